# Swing up Pendulum-v1 without target networks.
extends: sac-pendulum
algorithm:
  name: crossq
  lr: 1e-3
  lr_schedule: linear
