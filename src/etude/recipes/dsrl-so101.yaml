# Steer a run of pi05-so101 on the arm: set policy.model, and env.robot.task.instruction.
# Press s when an episode has succeeded. Only rehearsed at a tiny size.
extends: so101
kind: embodied
env:
  robot:
    watchdog: 1
policy:
  model: null
algorithm:
  name: dsrl
  gamma: 0.999
  start_steps: 3000
  updates_per_step: 1
  buffer_size: 20_000
train:
  steps: 60_000
  checkpoint_every: 5m
