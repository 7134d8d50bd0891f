# Teach SmolLM2-135M-Instruct sums and differences on a CPU. This is `make demo-llm`.
extends: grpo
policy:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  task: chain_sum
  kwargs: {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 2}
  template: "What is {metadata.expression}?"
  held_out: 200
reward:
  name: exact
  extract: last_number
rollout:
  max_new_tokens: 24
algorithm:
  lr: 1e-5
  lr_schedule: linear
backend:
  micro_batch_size: 64
train:
  iterations: 40
eval:
  every: 10
