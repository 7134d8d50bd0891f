# math-moonlight through Megatron, with the 64 experts of each layer shared out over 8 devices.
# Run here only at a tiny size. docs/megatron.md has the keys.
extends: math-moonlight
backend:
  name: megatron
  expert_parallel: 8
cluster:
  component_placement:
    actor,rollout: all
