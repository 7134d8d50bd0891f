# Train RECAP's value model on a LeRobot data set with successes and failures: set data.path.
extends: sft
kind: embodied
policy:
  head: value
  bins: 201
algorithm:
  name: recap
