# GRPO for pi0 on LIBERO-Spatial, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. docs/simulators.md has the other suites' settings.
extends: vla-grpo
env:
  id: libero/spatial
  num_envs: 64
  states: official
  max_episode_steps: 240
  kwargs:
    settle: 15
policy:
  name: pi0
  chunk: 5
  flow_steps: 4
  noisy_steps: one
  freeze: [backbone]
algorithm:
  lr: 5e-6
  prompts: 64
  minibatch_size: 2048
  epochs: 2
  logprob_level: chunk
  success_band: [0.1, 0.9]
  adam_beta2: 0.95
  weight_decay: 0.01
eval:
  states: official
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: 32
train:
  iterations: 1000
