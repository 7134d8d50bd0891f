# STEAM on tabletop episodes of mixed quality, with plain cloning to compare.
extends: mixed-tabletop
stages:
  - name: cloning
    extends: sft
    data:
      path: ${stages.mixed}
    train:
      steps: 160_000
  - name: value
    extends: steam-value
    data:
      path: ${stages.mixed}
    algorithm:
      stride: 4
    policy:
      bins: 8
    train:
      steps: 120_000
  - name: labels
    job: label
    label:
      share: 0.2
    data:
      path: ${stages.mixed}
    policy:
      model: ${stages.value}
  - name: guided
    extends: cfg
    data:
      path: ${stages.mixed}
      labels: ${stages.labels}
    train:
      steps: 160_000
