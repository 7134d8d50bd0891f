# Learn from a teleoperator's corrections: set env.id, and policy.model.
extends: dagger
algorithm:
  name: hg-dagger
