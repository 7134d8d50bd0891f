# An SO101 with its leader arm and two cameras: set the ports, and calibrate both arms.
env:
  id: robot
  max_episode_steps: 900
  robot:
    arms:
      arm:
        driver: so101
        port: /dev/ttyACM0
        calibration: follower.json
        teleop: {driver: leader, port: /dev/ttyACM1, calibration: leader.json}
    cameras:
      front: {driver: uvc, device: 0}
      wrist: {driver: uvc, device: 2}
    task:
      reset: both
