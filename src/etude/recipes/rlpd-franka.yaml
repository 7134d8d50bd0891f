# A simulated Franka arm picks up a cube, from 20 demonstrations and a reward for success alone.
# Install its simulator with `etude doctor --install franka-sim`.
extends: rlpd-metaworld
env:
  id: franka-sim/PandaPickCube
  max_episode_steps: null
  sparse: false
stages:
  - name: rl
    train:
      steps: 8_000
