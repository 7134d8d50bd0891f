# DAgger with an environment's scripted expert: set env.id.
env:
  id: null
algorithm:
  name: dagger
train:
  iterations: 20
