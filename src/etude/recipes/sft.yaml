# Fine-tune an embodied policy on a LeRobot data set: set data.path.
data:
  path: null
algorithm:
  name: sft
train:
  epochs: 20
