# Balance CartPole-v1 by the plain policy gradient.
extends: ppo
env:
  id: CartPole-v1
algorithm:
  name: reinforce
  lr_schedule: linear
train:
  steps: 300_000
