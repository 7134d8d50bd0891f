# GRPO on any causal language model: set policy.model, and data.path or data.task.
data:
  path: null
policy:
  model: null
algorithm:
  name: grpo
backend:
  micro_batch_size: 8
train:
  iterations: 100
