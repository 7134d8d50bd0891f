# PPO for OpenVLA-OFT in ManiSkill, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. RLinf trains on its own variation of this task.
extends: maniskill-ppo-openvla
policy:
  name: openvla-oft
  head: parallel_tokens
  stop_token: false
  chunk: 8
algorithm:
  clip_high: 0.28
  logprob_level: dimension
