# Refine a frozen policy's chunks: set env.id, policy.model, and data.path for the RL token.
kind: embodied
env:
  id: null
  num_envs: 8
stages:
  - name: token
    extends: sft
    algorithm:
      name: rl-token
  - name: rl
    extends: dsrl
    policy:
      model: ${stages.token}
    algorithm:
      name: rlt
