# Flow-GRPO on SD3 or Wan, with LoRA: set policy.model, data.path and reward.name.
data:
  path: null
policy:
  name: diffusion
  model: null
  lora: 32
  lora_alpha: 64
reward:
  name: compressibility
rollout:
  guidance: 4.5
algorithm:
  name: flow-grpo
  minibatch_size: 96
  kl_coef: 0.004
backend:
  micro_batch_size: 8
eval:
  flow_steps: 40
train:
  iterations: 100
