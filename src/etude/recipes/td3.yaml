# TD3 on any environment with a bounded Box of actions: set env.id.
env:
  id: null
  num_envs: 1
algorithm:
  name: td3
train:
  steps: 1e6
