# PPO for pi0 on MT50, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one.
extends: vla-ppo
env:
  id: metaworld/MT50
  num_envs: 64
  max_episode_steps: 100
  kwargs:
    cameras: [corner2]
    size: 480
policy:
  name: pi0
  chunk: 5
  flow_steps: 5
  noisy_steps: one
  freeze: [backbone]
algorithm:
  lr: 1e-5
  rollout_steps: 800
  minibatch_size: 2048
  epochs: 4
  logprob_level: chunk
  lr_schedule: constant
  bootstrap: never
  average: sequence
  gamma: 0.998  # 0.99 for each chunk
  critic_lr_scale: 10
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
