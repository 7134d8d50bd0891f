# A simulated arm with the SO101's joints, in real time, for rehearsal. It is to touch a button.
env:
  id: robot
  max_episode_steps: 90
  robot:
    operator: scripted
    arms:
      arm:
        driver: mujoco
        home: [0, -0.2, 0.2, 0.4, 0]
        limits:
          workspace: [[0.05, -0.25, 0.02], [0.35, 0.25, 0.35]]
    cameras:
      front: {driver: mujoco, size: [64, 64]}
    task:
      instruction: Touch the red button.
      goal: {arm: [0.24, 0.08, 0.06]}
      tolerance: 0.025
      spread: 0.3
