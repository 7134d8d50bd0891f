# Double, duelling DQN on any environment with Discrete actions: set env.id.
env:
  id: null
  num_envs: 1
algorithm:
  name: dqn
train:
  steps: 1e6
