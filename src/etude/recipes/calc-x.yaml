# Agent Lightning's Calc-X on Qwen2.5-1.5B-Instruct, with RLinf's settings. Not reproduced here.
# Set data.path to its train.parquet. docs/agents.md says where the two differ.
extends: agent
policy:
  model: Qwen/Qwen2.5-1.5B-Instruct
data:
  prompt_key: question
  answer_key: result
  max_prompt_tokens: 4096
  template: "{prompt} Finish with your result in the form ### ANSWER: result ###."
agent:
  name: calc-x
  tools: [calculator]
  max_context: 6144
  max_time: 300
reward:
  extract: "### ANSWER: (.*?) ###"
rollout:
  engine: sglang
  max_new_tokens: 2048
algorithm:
  prompts: 32
  group_size: 4
  advantage: by_turn
  clip_high: 0.3
  dual_clip: 3
  weight_decay: 0.01
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: null
  micro_batch_tokens: 11008
  activation_checkpointing: true
