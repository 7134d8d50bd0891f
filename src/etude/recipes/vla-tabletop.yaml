# Collect, fine-tune, reinforce and evaluate on the tabletop task. This is `make demo-vla`.
env:
  id: tabletop
  num_envs: 128
eval:
  episodes: 450
stages:
  - name: demos
    job: collect
    collect:
      episodes: 36
  - name: sft
    extends: sft
    data:
      path: ${stages.demos}
      held_out: 0
    policy:
      head: flow
      channels: [16]
      keypoints: 4
      hidden: [64]
    algorithm:
      lr: 6e-3
      weight_decay: 1.0
      examples: 4096
    train:
      epochs: 50
  - name: rl
    extends: vla-ppo
    policy:
      model: ${stages.sft}
      noise_level: 1.0
    algorithm:
      lr: 2e-3
      lr_schedule: linear
      gamma: 0.97
      rollout_steps: 32
      minibatch_size: 512
    train:
      steps: 2_500_000
  - name: shuffled-instructions
    job: eval
    policy:
      model: ${stages.rl}
    eval:
      ablate: instruction
  - name: blank-images
    job: eval
    policy:
      model: ${stages.rl}
    eval:
      ablate: images
