# The sums of grpo-arithmetic, by Reinforce++.
extends: grpo-arithmetic
algorithm:
  name: reinforce++
  prompts: 16
  group_size: 4
train:
  iterations: 16
