# Teach MuJoCo's HalfCheetah-v5 to run, in a million steps.
extends: ppo
env:
  id: HalfCheetah-v5
policy:
  log_std: -1.0
algorithm:
  gamma: 0.98
  gae_lambda: 0.92
train:
  steps: 1e6
eval:
  every: 100
