# GRPO for multiple-choice VQA on Qwen2.5-VL-3B, with RLinf's settings. Not reproduced here.
# The instruction is Etude's own. RLinf makes five passes over the data, which train.steps can set.
extends: grpo
policy:
  model: Qwen/Qwen2.5-VL-3B-Instruct
data:
  path: keplerccc/Robo2VLM-1
  choice_keys: [choices]
  template: "{prompt}\nReason in <think></think>, then give the letter in <answer></answer>."
  max_prompt_tokens: 1024
reward:
  name: choice
rollout:
  engine: sglang
  max_new_tokens: 1024
algorithm:
  prompts: 8
  group_size: 8
  minibatch_size: 16
  average: sequence
  normalize_advantage: true
  lr: 2e-5
  adam_beta2: 0.95
  adam_eps: 1e-5
  weight_decay: 0.05
  max_grad_norm: 0.8
backend:
  name: fsdp
  precision: bf16
  activation_checkpointing: true
train:
  iterations: 1000
