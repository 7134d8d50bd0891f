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
    # The task has no reward of its own.
    pay: {is_src_obj_grasped: 0.1, consecutive_grasp: 0.1, success_and_is_src_obj_grasped: 1}
    pay_change: true
policy:
  name: openvla
  unnorm_key: bridge_orig
  gripper: high_opens
  center_crop: false
  lanczos: false
  top_k: 50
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
