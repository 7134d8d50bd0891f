# The sums of grpo-arithmetic, by GRPO on a LoRA adapter.
extends: grpo-arithmetic
policy:
  lora: 16
algorithm:
  lr: 3e-4
train:
  iterations: 20
