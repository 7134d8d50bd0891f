# SAC pushes a cube to its goal in ManiSkill, from state and without demonstrations.
# Install its simulator with `etude doctor --install maniskill`.
extends: sac
env:
  id: maniskill/PushCube-v1
  num_envs: 4
  kwargs:
    control_mode: pd_ee_delta_pos
    ignore_terminations: true
policy:
  hidden: [128, 128]
  normalize_obs: true
algorithm:
  lr: 1e-3
  gamma: 0.85
  n_step: 3
  tau: 0.02
  minibatch_size: 128
  rollout_steps: 500
  cycle_steps: 5
  critic_hidden: [128, 128]
  critic_layer_norm: true
  temperature: 0.05
train:
  steps: 30_000
