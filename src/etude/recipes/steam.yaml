# STEAM on a LeRobot data set of mixed quality, with plain cloning to compare: set data.path.
extends: recap
stages:
  - name: value
    extends: steam-value
