# PPO for pi0.5 on MT50, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one.
extends: metaworld-ppo-pi0
policy:
  name: pi05
algorithm:
  critic_lr_scale: 20
  lr: 5e-6
  lr_schedule: cosine
