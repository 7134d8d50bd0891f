# Collect, fine-tune, reinforce and evaluate on the tabletop task. This is `make demo-vla`.
env:
  id: tabletop
  num_envs: 128
eval:
  episodes: 450
stages:
  - name: demos
    job: collect
    collect:
      episodes: 54
  - name: sft
    extends: sft
    data:
      path: ${stages.demos}
    policy:
      head: flow
      channels: [16, 16]
    algorithm:
      lr: 3e-3
    train:
      epochs: 200
  - name: rl
    extends: vla-ppo
    policy:
      model: ${stages.sft}
    algorithm:
      lr: 3e-4
      rollout_steps: 32
    train:
      steps: 200_000
  - name: shuffled-instructions
    job: eval
    policy:
      model: ${stages.rl}
    eval:
      ablate: instruction
  - name: blank-images
    job: eval
    policy:
      model: ${stages.rl}
    eval:
      ablate: images
