# Teach a MetaWorld arm to open a window. This is `make demo`.
extends: ppo
env:
  id: metaworld/window-open-v3
  num_envs: 32
  max_episode_steps: 100
policy:
  log_std: -0.5
algorithm:
  rollout_steps: 64
  minibatch_size: 256
  lr: 1e-3
  gamma: 0.97
  gae_lambda: 0.9
train:
  steps: 220_000
eval:
  episodes: 100
  every: 25
