# Learn to open MetaWorld's drawer from a camera and demonstrations alone.
env:
  id: metaworld/drawer-open-v3
  num_envs: 4
  max_episode_steps: 120
  kwargs:
    cameras: [corner2]
    size: 48
eval:
  episodes: 50
stages:
  - name: demos
    job: collect
    collect:
      episodes: 30
      keep: successes
  - name: sft
    extends: sft
    data:
      path: ${stages.demos}
    policy:
      head: flow
      chunk: 8
    algorithm:
      lr: 3e-3
    train:
      epochs: 40
  - name: blank-images
    job: eval
    policy:
      model: ${stages.sft}
    eval:
      ablate: images
