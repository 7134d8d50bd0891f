# One flow policy for three MetaWorld tasks, from state: one demonstration of each, then GRPO.
env:
  id: metaworld/coffee-button-v3,plate-slide-v3,window-open-v3
  num_envs: 12
  max_episode_steps: 100
eval:
  episodes: 150
stages:
  - name: demos
    job: collect
    collect:
      episodes: 3
      keep: successes
  - name: sft
    extends: sft
    data:
      path: ${stages.demos}
      held_out: 0
    policy:
      head: flow
      flow_steps: 2
      hidden: [64, 64]
    algorithm:
      lr: 3e-3
      examples: 4096
    train:
      epochs: 120
  - name: rl
    extends: vla-grpo
    policy:
      model: ${stages.sft}
      flow_noise: learned
      noise_range: [0.5, 1.0]
    algorithm:
      prompts: 9
      group_size: 4
      lr: 1e-3
      lr_schedule: linear
      epochs: 2
    train:
      steps: 500_000
