# PPO for pi0 in ManiSkill, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. RLinf trains on its own variation of this task.
extends: vla-ppo
env:
  id: maniskill/PutCarrotOnPlateInScene-v1
  max_episode_steps: 80
  num_envs: 320
  kwargs:
    backend: gpu
    cameras: [3rd_view_camera]
    # The task has no reward of its own.
    pay: {is_src_obj_grasped: 0.1, consecutive_grasp: 0.1, success_and_is_src_obj_grasped: 1}
    pay_change: true
policy:
  name: pi0
  chunk: 5
  flow_steps: 4
  flow_noise: learned
  noisy_steps: averaged
  freeze: [backbone]
algorithm:
  lr: 7.91e-6
  rollout_steps: 80
  minibatch_size: 5120
  epochs: 4
  entropy_coef: 0.005
  logprob_level: dimension
  lr_schedule: constant
  bootstrap: always
  gamma: 0.998  # 0.99 for each chunk
  critic_lr_scale: 19.6
  value_clip: 0.2
  huber_delta: 10
  adam_beta2: 0.95
  adam_eps: 1e-8
  weight_decay: 0.01
  max_grad_norm: 1.0
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: 32
train:
  iterations: 1000
