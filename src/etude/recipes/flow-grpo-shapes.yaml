# Pretrain a tiny SD3 on loosely captioned shapes, then reinforce it with Flow-GRPO. No download.
data:
  task: shapes
  held_out: 20
reward:
  name: shapes
rollout:
  flow_steps: 6
  guidance: 1.0
  text_length: 5
  batch_size: 128
eval:
  flow_steps: null
  samples: 16
backend:
  micro_batch_size: null
train:
  threads: 1
stages:
  - name: pretrain
    extends: sft-diffusion
    data:
      looseness: 0.3
      caption_dropout: 0.0
    policy:
      model: tiny-sd3
    algorithm:
      lr: 6e-3
      warmup: 3
      adam_beta2: 0.95
      minibatch_size: 64
      examples: 1024
    train:
      steps: 204_800
  - name: rl
    extends: flow-grpo
    policy:
      model: ${stages.pretrain}
      lora: 8
      lora_alpha: 16
    rollout:
      noise_level: 0.5
    algorithm:
      lr: 3e-3
      lr_schedule: linear
      prompts: 16
      group_size: 16
      minibatch_size: null
      trained_steps: 3
      spread: group
      kl_coef: 0.0
    train:
      iterations: 80
