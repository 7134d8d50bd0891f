# Fine-tune SD3 or Wan on pictures with captions: set policy.model and data.path.
data:
  path: null
  caption_dropout: 0.1
policy:
  name: diffusion
  model: null
algorithm:
  name: sft
  lr: 1e-5
  minibatch_size: 16
backend:
  micro_batch_size: 8
eval:
  loss: true
  flow_steps: 40
train:
  epochs: auto
