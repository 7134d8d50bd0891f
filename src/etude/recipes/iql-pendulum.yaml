# Swing up Pendulum-v1 from recorded episodes of any quality: set data.path.
extends: iql
env:
  id: Pendulum-v1
policy:
  hidden: [64, 64]
algorithm:
  lr: 2e-3
  lr_schedule: cosine
  gamma: 0.98
  tau: 0.02
  expectile: 0.9
  cycle_steps: 50
  critic_hidden: [64, 64]
train:
  steps: 15_000
