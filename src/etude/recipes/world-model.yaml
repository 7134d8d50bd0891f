# Train a world model on a LeRobot data set: set data.path.
extends: sft
kind: embodied
policy:
  name: world
