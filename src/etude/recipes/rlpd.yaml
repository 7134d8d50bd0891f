# SAC with demonstrations in every minibatch: set env.id and data.path.
env:
  id: null
  num_envs: 1
data:
  path: null
algorithm:
  name: rlpd
train:
  steps: 100_000
