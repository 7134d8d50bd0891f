# A simulated arm opens a drawer from 20 demonstrations and a reward that comes only with success.
env:
  id: metaworld/drawer-open-v3
  max_episode_steps: 150
  sparse: true
stages:
  - name: demos
    job: collect
    collect:
      episodes: 20
      keep: successes
  - name: rl
    extends: rlpd
    data:
      path: ${stages.demos}
    policy:
      hidden: [64, 64]
      normalize_obs: true
    algorithm:
      lr: 1e-3
      gamma: 0.97
      n_step: 3
      tau: 0.02
      minibatch_size: 128
      cycle_steps: 10
      updates_per_step: 2
      actor_delay: 2
      critics: 4
      critic_hidden: [64, 64]
      temperature: 0.01
      backup_entropy: false
    train:
      steps: 10_000
