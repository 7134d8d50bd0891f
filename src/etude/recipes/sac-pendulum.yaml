# Swing up Pendulum-v1 in 20,000 steps. algorithm.name may be td3, ddpg or sac-flow too.
extends: sac
env:
  id: Pendulum-v1
policy:
  hidden: [64, 64]
algorithm:
  lr: 2e-3
  gamma: 0.98
  minibatch_size: 128
  cycle_steps: 10
  critic_hidden: [64, 64]
train:
  steps: 20_000
