# PPO for pi0.5 in ManiSkill, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. RLinf trains on its own variation of this task.
extends: maniskill-ppo-pi0
policy:
  name: pi05
algorithm:
  epochs: 5
  logprob_level: chunk
  entropy_coef: 1.43e-4  # 0.005 for the mean of a chunk's 35 entries
