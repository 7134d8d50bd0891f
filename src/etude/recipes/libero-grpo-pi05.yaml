# GRPO for pi0.5 on LIBERO-Spatial, with RLinf's settings. Not reproduced here.
# Set policy.model to a fine-tuned one. docs/simulators.md has the other suites' settings.
extends: libero-grpo-pi0
policy:
  name: pi05
  flow_steps: 3
algorithm:
  epochs: 1
