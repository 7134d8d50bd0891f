# Steer a frozen flow policy by the noise that it starts from: set env.id and policy.model.
kind: embodied
env:
  id: null
  num_envs: 8
policy:
  model: null
algorithm:
  name: dsrl
train:
  steps: 200_000
