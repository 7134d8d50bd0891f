# GRPO for maths on DeepSeek-R1-Distill-Qwen-1.5B, with RLinf's settings. Not reproduced here.
# RLinf runs it on 16 nodes of 8 GPUs. docs/coming-from.md says where the two differ.
extends: grpo
policy:
  model: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  path: AReaL-boba-106k.jsonl  # from the data set inclusionAI/AReaL-boba-Data
  chat: false  # its prompts have the template in them
  max_prompt_tokens: 1024
reward:
  name: math
  scale: 10
  shift: -5
rollout:
  engine: sglang
  max_new_tokens: 27648
algorithm:
  prompts: 512
  group_size: 16
  minibatch_size: 2048
  average: sequence  # RLinf's token-mean, over micro-batches of one sequence
  normalize_advantage: true
  max_ratio: 5
  lr: 2e-5
  adam_beta2: 0.95
  adam_eps: 1e-5
  weight_decay: 0.05
  max_grad_norm: 0.8
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: null
  micro_batch_tokens: 28672
  activation_checkpointing: true
train:
  iterations: 1035  # five passes over the data
