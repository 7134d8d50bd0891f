# WideSeek-R1 on Qwen3-4B, with RLinf's settings. Not reproduced here.
# Set data.path, and start a retrieval server. docs/agents.md says where the two differ.
extends: agent
policy:
  model: Qwen/Qwen3-4B
data:
  system_prompt: >-
    You lead a team. Split the question into parts that can be researched apart, and give each to a
    sub-agent. When you know enough, put your answer in \boxed{}, or a table that was asked for in a
    ```markdown block.
agent:
  name: wideseek
  tools: [search, access]
  max_turns: 10
  sub_turns: 20
  max_calls: 5
  max_agents: 100
  max_context: 32000
  search: {url: "http://localhost:8000"}
reward:
  name: table
rollout:
  engine: sglang
  max_new_tokens: 8192
algorithm:
  prompts: 128
  group_size: 8
  average: agent
  clip_high: 0.28
  dual_clip: 10
  kl_coef: 0.001
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: null
  micro_batch_tokens: 32000
  activation_checkpointing: true
