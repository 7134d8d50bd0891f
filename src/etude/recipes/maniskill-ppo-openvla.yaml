# PPO for OpenVLA in ManiSkill, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. RLinf trains on its own variation of this task.
extends: vla-ppo
env:
  id: maniskill/PutCarrotOnPlateInScene-v1
  max_episode_steps: 80
  num_envs: 128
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
  lora: 32
  value_gradient: true
algorithm:
  lr: 1e-4
  rollout_steps: 160
  minibatch_size: 640
  epochs: 1
  lr_schedule: constant
  bootstrap: always
  reward_level: action
  critic_lr_scale: 30
  value_clip: 0.2
  huber_delta: 10
  adam_eps: 1e-8
  weight_decay: 0.01
  max_grad_norm: 10
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: 32
train:
  iterations: 1000
