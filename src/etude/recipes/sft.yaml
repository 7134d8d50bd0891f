# Fine-tune on data.path: an embodied policy for 20 epochs, or the language model policy.model for 3.
data:
  path: null
algorithm:
  name: sft
train:
  epochs: auto
