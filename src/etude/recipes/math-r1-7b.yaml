# GRPO for maths on DeepSeek-R1-Distill-Qwen-7B, with RLinf's settings. Not reproduced here.
extends: math-r1-1.5b
policy:
  model: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
algorithm:
  group_size: 32
  minibatch_size: 4096
  max_grad_norm: 1.0
  average: token
