# Fine-tune a flow policy with the advantage as a condition: set data.path and data.labels.
extends: sft
kind: embodied
data:
  labels: null
policy:
  guidance: 1.0
algorithm:
  name: cfg
