# A flow policy that knows three MetaWorld tasks from one demonstration each is steered by its noise.
env:
  id: metaworld/coffee-button-v3,plate-slide-v3,window-open-v3
  num_envs: 3
  max_episode_steps: 100
eval:
  episodes: 90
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
    extends: dsrl
    policy:
      model: ${stages.sft}
    steering:
      hidden: [64, 64]
      noise_bound: 3
    algorithm:
      lr: 1e-3
      gamma: 0.98
      tau: 0.02
      n_step: 3
      minibatch_size: 128
      critic_hidden: [64, 64]
      cycle_steps: 64
      rollout_steps: 1024
    train:
      steps: 36_000
