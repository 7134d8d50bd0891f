# Train STEAM's ensemble on the successful episodes of a LeRobot data set: set data.path.
extends: sft
kind: embodied
data:
  keep: successes
policy:
  head: offsets
  bins: 32
algorithm:
  name: steam
