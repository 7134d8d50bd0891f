# Recurrent PPO names a sign that it saw many steps ago. algorithm.name=ppo stays at chance.
extends: ppo
env:
  id: recall
  num_envs: 16
algorithm:
  name: recurrent-ppo
  rollout_steps: 64
  minibatch_size: 512
  epochs: 4
  lr: 3e-3
train:
  steps: 50_000
