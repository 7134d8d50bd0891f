# The sums of grpo-arithmetic, distilled from a run of that recipe: set algorithm.teacher.
extends: grpo-arithmetic
algorithm:
  name: opd
  teacher: null
  prompts: 32
train:
  iterations: 12
