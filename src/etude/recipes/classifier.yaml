# Train a success classifier on a LeRobot data set: set data.path.
extends: sft
policy:
  head: success
algorithm:
  name: classifier
