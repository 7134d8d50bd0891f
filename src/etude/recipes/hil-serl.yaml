# HIL-SERL on the MuJoCo arm: demonstrations, a success classifier, then RLPD with interventions.
extends: mujoco-arm
env:
  robot:
    control: joint_steps
    arms:
      arm: {gripper: false}
stages:
  - name: demos
    job: collect
    collect:
      episodes: 10
      closing_frame: true
  # A policy finds every state that a classifier wrongly likes, so it must have seen many failures,
  # and only clear successes.
  - name: examples
    job: collect
    env:
      max_episode_steps: 120
      robot:
        task: {linger: 120, spread: 1.0, tolerance: 0.018}
        tip_speed: 0.3
        joint_speed: 1.4
    collect:
      episodes: 40
  - name: classifier
    extends: classifier
    data:
      path: ${stages.examples}
    algorithm:
      lr: 3e-3
    train:
      epochs: 40
  - name: rl
    extends: rlpd
    env:
      cameras: {front: null}
    data:
      path: ${stages.demos}
    reward:
      name: classifier
      model: ${stages.classifier}
      threshold: 0.9
    policy:
      hidden: [64, 64]
      normalize_obs: true
    algorithm:
      lr: 1e-3
      gamma: 0.95
      tau: 0.02
      minibatch_size: 128
      rollout_steps: 200
      cycle_steps: 5
      start_steps: 0
      updates_per_step: 4
      actor_delay: 2
      critics: 4
      critic_hidden: [64, 64]
      temperature: 0.01
      backup_entropy: false
      buffer_size: 100_000
    train:
      steps: 4000
    eval:
      episodes: 0
  - name: score
    job: eval
    policy:
      model: ${stages.rl}
    eval:
      episodes: 20
