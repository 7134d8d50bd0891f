# GRPO for maths on Moonlight-16B-A3B, with RLinf's settings. Not reproduced here.
# Etude runs no code that comes with a model, so the folder needs a tokenizer.json.
extends: math-r1-1.5b
policy:
  model: moonshotai/Moonlight-16B-A3B-Instruct
data:
  chat: true
  layouts: false  # as in RLinf, its template goes around the one that the prompts have
  max_prompt_tokens: 4096
rollout:
  max_new_tokens: 4096
algorithm:
  prompts: 128
  group_size: 8
  minibatch_size: 256
  clip_high: 0.28
  lr: 1e-6
  adam_beta2: 0.98
  adam_eps: 1e-8
  weight_decay: 0.1
  max_grad_norm: 1.0
  average: token
  max_ratio: null
backend:
  micro_batch_tokens: 8192
train:
  iterations: 4140  # five passes over the data
