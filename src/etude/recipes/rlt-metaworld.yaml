# A flow policy that knows three MetaWorld tasks from one demonstration each has its chunks refined.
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
  - name: token
    extends: sft
    data:
      path: ${stages.demos}
      held_out: 0
    policy:
      model: ${stages.sft}
    steering:
      token_width: 16
      token_layers: 1
    algorithm:
      name: rl-token
      lr: 3e-3
      examples: 4096
    eval:
      episodes: 0
    train:
      epochs: 60
  - name: rl
    extends: dsrl
    policy:
      model: ${stages.token}
    steering:
      hidden: [64, 64]
      log_std: -1.2
    algorithm:
      name: rlt
      reference_coef: 0.1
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
