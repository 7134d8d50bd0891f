# PPO on any Gymnasium environment: set env.id.
env:
  id: null
algorithm:
  name: ppo
train:
  steps: 1e6
