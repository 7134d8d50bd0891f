# RECAP on a LeRobot data set of mixed quality, with plain cloning to compare: set data.path.
kind: embodied
stages:
  - name: value
    extends: recap-value
  - name: labels
    job: label
    policy:
      model: ${stages.value}
  - name: cloning
    extends: sft
  - name: guided
    extends: cfg
    data:
      labels: ${stages.labels}
