# PPO on any Gymnasium environment: set env.id. On a language model: set policy.model and data.path.
env:
  id: null
algorithm:
  name: ppo
train:
  steps: 1e6
