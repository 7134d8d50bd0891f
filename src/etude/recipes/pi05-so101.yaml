# Fine-tune pi0.5 on SO101 data in LeRobot's units: set data.path. Only rehearsed at a tiny size.
# For data from -100 to 100, put -100..100 in place of each deg.
extends: sft
data:
  action_units: [deg, deg, deg, deg, deg, 0..100]
  action_mode: absolute
  image_size: [224, 224]
policy:
  name: pi05
  model: null
  chunk: 25
  lora: 32
algorithm:
  lr: 5e-5
  minibatch_size: 32
backend:
  micro_batch_size: 4
train:
  epochs: 10
