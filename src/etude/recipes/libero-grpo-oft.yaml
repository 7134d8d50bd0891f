# GRPO for OpenVLA-OFT on LIBERO-Spatial, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. docs/simulators.md has the other suites' settings.
extends: vla-grpo
env:
  id: libero/spatial
  num_envs: 64
  states: official
  max_episode_steps: 512
  kwargs:
    cameras: [agentview]
    settle: 15
    open_gripper: false
policy:
  name: openvla-oft
  head: parallel_tokens
  stop_token: false
  unnorm_key: libero_spatial
  gripper: low_opens
  center_crop: false
  lanczos: false
  chunk: 8
  temperature: 1.6
algorithm:
  lr: 2e-5
  prompts: 128
  minibatch_size: 16384
  clip_high: 0.28
  logprob_level: dimension
  success_band: [0.1, 0.9]
  weight_decay: 0.01
eval:
  states: official
  temperature: 1.6
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: 32
train:
  iterations: 1000
