# Offline RL on recorded episodes: set data.path, and env.id to evaluate.
env:
  id: null
  num_envs: 1
data:
  path: null
algorithm:
  name: iql
train:
  steps: 1e6
