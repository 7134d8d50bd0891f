# GRPO for OpenVLA-OFT on MT50, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one.
extends: vla-grpo
env:
  id: metaworld/MT50
  num_envs: 64
  max_episode_steps: 100
  kwargs:
    cameras: [corner2]
    size: 480
policy:
  name: openvla-oft
  head: parallel_tokens
  stop_token: false
  unnorm_key: meta_world_strict
  action_dims: [0, 1, 2, 6]
  gripper: as_is
  center_crop: false
  lanczos: false
  chunk: 1
  temperature: 1.6
algorithm:
  lr: 2e-5
  prompts: 128
  minibatch_size: 12800
  clip_high: 0.28
  logprob_level: dimension
  success_band: [0.02, 0.2]  # mean returns of 0.1 to 1, where a success pays 5
  weight_decay: 0.01
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: 32
train:
  iterations: 1000
