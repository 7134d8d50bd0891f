# DiffusionNFT on SD3 or Wan, with LoRA: set policy.model, data.path and reward.name.
extends: flow-grpo
rollout:
  guidance: 1.0
algorithm:
  name: nft
  minibatch_size: null
  kl_coef: 0.0001
