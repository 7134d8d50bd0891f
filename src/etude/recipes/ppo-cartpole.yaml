# Balance CartPole-v1. Takes seconds.
extends: ppo
env:
  id: CartPole-v1
algorithm:
  rollout_steps: 128
  minibatch_size: 256
  epochs: 4
  lr: 1e-3
train:
  steps: 150_000
eval:
  every: 25
