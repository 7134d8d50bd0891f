# The same tiny SD3 as in flow-grpo-shapes, reinforced with DiffusionNFT.
extends: flow-grpo-shapes
stages:
  rl:
    algorithm:
      name: nft
      kl_coef: 0.3
    train:
      iterations: 40
