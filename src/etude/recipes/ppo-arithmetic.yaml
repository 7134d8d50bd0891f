# The sums of grpo-arithmetic, by PPO with a critic.
extends: grpo-arithmetic
algorithm:
  name: ppo
  prompts: 8
  group_size: 4
  critic_lr: 2e-5
train:
  iterations: 16
