# Teach MuJoCo's Hopper-v5 to hop, in a million steps.
extends: ppo
env:
  id: Hopper-v5
train:
  steps: 1e6
eval:
  every: 100
