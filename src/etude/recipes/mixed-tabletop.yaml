# Record tabletop episodes of mixed quality: a weak policy's, and now and then the expert's.
env:
  id: tabletop
  num_envs: 128
  kwargs:
    size: 16
eval:
  episodes: 450
policy:
  channels: [16]
  keypoints: 4
  hidden: [64]
algorithm:
  lr: 6e-3
  weight_decay: 0.3
  examples: 4096
stages:
  - name: demos
    job: collect
    collect:
      episodes: 36
  - name: weak
    extends: sft
    data:
      path: ${stages.demos}
    algorithm:
      weight_decay: 1.0
    train:
      steps: 16_000
    eval:
      episodes: 0
  - name: mixed
    job: collect
    policy:
      model: ${stages.weak}
    collect:
      episodes: 1200
      expert_share: 0.5
