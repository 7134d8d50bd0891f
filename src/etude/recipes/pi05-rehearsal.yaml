# pi05-so101 and then dsrl-so101, on the MuJoCo arm: set stages.sft.policy.model.
extends: mujoco-arm
env:
  robot:
    cameras:
      front: {size: [224, 224]}
      wrist: {driver: mujoco, view: side}
    task:
      reset: scripted
stages:
  - name: demos
    job: collect
    env:
      robot:
        units: [deg, deg, deg, deg, deg, 0..100]
    collect:
      episodes: 20
  - name: sft
    extends: pi05-so101
    env:
      id: null
    data:
      path: ${stages.demos}
  - name: rl
    extends: dsrl-so101
    policy:
      model: ${stages.sft}
    algorithm:
      start_steps: 300
    train:
      steps: 3000
