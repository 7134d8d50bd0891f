# The sums of grpo-arithmetic, by DAPO.
extends: grpo-arithmetic
algorithm:
  name: dapo
  refills: 2
train:
  iterations: 12
