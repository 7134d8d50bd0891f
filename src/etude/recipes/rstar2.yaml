# rStar2-Agent on Qwen2.5-7B-Instruct, with RLinf's settings. Not reproduced here.
# Set data.path to maths problems. docs/agents.md says where the two differ.
extends: agent
policy:
  model: Qwen/Qwen2.5-7B-Instruct
data:
  max_prompt_tokens: 2048
  system_prompt: >-
    Reason inside <reason> </reason>, and run Python where it helps.
    End with your result, in \boxed{}, inside <answer> </answer>.
agent:
  name: rstar2
  tools: [python]
  max_turns: 5
  max_calls: 1
  max_tokens: 8192
  max_context: 10240
  max_observation: 256
reward:
  name: math
  extract: answer_tag
  timeout: 6
rollout:
  engine: sglang
  max_new_tokens: 8192
algorithm:
  name: grpo-roc
  prompts: 128
  group_size: 32
  keep: 16
  dual_clip: 3
  weight_decay: 0.01
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: null
  micro_batch_tokens: 16384
  activation_checkpointing: true
