# The same tiny SD3 as in flow-grpo-shapes, reinforced with DiffusionNFT.
extends: flow-grpo-shapes
stages:
  rl:
    algorithm:
      name: nft
      lr: 3e-3
      kl_coef: 0.3
