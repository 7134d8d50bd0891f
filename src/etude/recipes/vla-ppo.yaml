# PPO for a policy that emits chunks of actions: set env.id, and policy.model.
kind: embodied
env:
  id: null
  num_envs: 32
algorithm:
  name: ppo
train:
  steps: 1e6
