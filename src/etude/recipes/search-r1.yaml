# Search-R1 on Qwen2.5-3B-Instruct, with RLinf's settings. Not reproduced here.
# It needs a retrieval server. docs/agents.md says where the two differ.
extends: agent
policy:
  model: Qwen/Qwen2.5-3B-Instruct
data:
  path: Search-R1-Data/train.jsonl
  max_prompt_tokens: 4096
agent:
  name: search-r1
  tools: [search]
  max_turns: 2
  max_tokens: 3000
  max_context: 7096
  search: {url: "http://localhost:8000", top_k: 3}
reward:
  extract: answer_tag
rollout:
  engine: sglang
  max_new_tokens: 3000
algorithm:
  prompts: 512
  group_size: 4
  minibatch_size: 1024
  kl_coef: 0.001
backend:
  name: fsdp
  precision: bf16
  micro_batch_size: null
  micro_batch_tokens: 11008
  activation_checkpointing: true
