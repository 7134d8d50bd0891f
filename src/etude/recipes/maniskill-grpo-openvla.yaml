# GRPO for OpenVLA in ManiSkill, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. RLinf trains on its own variation of this task.
extends: vla-grpo
env:
  id: maniskill/PutCarrotOnPlateInScene-v1
  max_episode_steps: 80
  num_envs: 256
  kwargs:
    backend: gpu
    cameras: [3rd_view_camera]
policy:
  name: openvla
  unnorm_key: bridge_orig
  gripper: high_opens
  center_crop: false
  lanczos: false
algorithm:
  lr: 1e-5
  prompts: 32
  minibatch_size: 640
  clip_high: 0.28
  logprob_level: dimension
  weight_decay: 0.01
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: 32
train:
  iterations: 1000
