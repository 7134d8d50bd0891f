# One policy for MetaWorld's MT10, from state and instruction, taught by the scripted experts.
env:
  id: metaworld/MT10
  num_envs: 20
stages:
  - name: demos
    job: collect
    collect:
      episodes: 100
      keep: successes
  - name: dagger
    extends: dagger
    data:
      path: ${stages.demos}
      held_out: 0
    policy:
      head: regression
      chunk: 4
      hidden: [256, 256]
    algorithm:
      lr: 2e-3
      minibatch_size: 256
      examples: 131072
    train:
      iterations: 12
    eval:
      states: official
