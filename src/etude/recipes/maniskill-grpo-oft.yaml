# GRPO for OpenVLA-OFT in ManiSkill, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. RLinf trains on its own variation of this task.
extends: maniskill-grpo-openvla
policy:
  name: openvla-oft
  head: parallel_tokens
  stop_token: false
  chunk: 8
  lora: 32
  top_k: null
algorithm:
  lr: 1e-4
  max_grad_norm: 10
