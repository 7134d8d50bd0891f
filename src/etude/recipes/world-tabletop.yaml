# Reinforce a policy inside a world model that is learned from its own episodes, and evaluate it
# on the true tabletop task.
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
  - name: tries
    job: collect
    policy:
      model: ${stages.sft}
      noise_level: 1.0
    collect:
      episodes: 2000
      closing_frame: true
  - name: world
    extends: world-model
    data:
      path: ${stages.tries}
      held_out: 90
    algorithm:
      lr: 2e-3
      lr_schedule: linear
      minibatch_size: 64
    train:
      epochs: 5
  - name: rl
    extends: vla-ppo
    env:
      id: world
      world:
        model: ${stages.world}
        data: ${stages.tries}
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
      steps: 500_000
  - name: truth
    job: eval
    policy:
      model: ${stages.rl}
