# Teach MuJoCo's Hopper-v5 to hop, in 100,000 steps.
extends: sac
env:
  id: Hopper-v5
train:
  steps: 100_000
