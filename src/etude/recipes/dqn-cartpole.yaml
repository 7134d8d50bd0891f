# Balance CartPole-v1 by Q-learning.
extends: dqn
env:
  id: CartPole-v1
  num_envs: 4
policy:
  hidden: [128, 128]
  normalize_obs: true
algorithm:
  lr: 1e-3
  lr_schedule: linear
  n_step: 20  # a cart that drifts off the track shows only many steps later
  minibatch_size: 128
  cycle_steps: 20
  target_period: 500
train:
  steps: 100_000
