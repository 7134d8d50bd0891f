# Serve code completions to an editor, and learn from what is accepted. `etude serve` runs it.
# The model, batch and rate are RLinf's. docs/serve.md says where the two differ.
policy:
  model: Qwen/Qwen2.5-Coder-1.5B
data:
  chat: false
  max_prompt_tokens: 1024
reward:
  name: none
serve:
  learn: true
rollout:
  max_new_tokens: 64
  temperature: 0.7
algorithm:
  name: reinforce++
  lr: 2e-6
  prompts: 16
  minibatch_size: 8
  kl_coef: 0
  kl_estimator: k3
  kl_in: loss
backend:
  micro_batch_size: 4
