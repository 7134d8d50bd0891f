# Teach SmolLM2-135M-Instruct to look up facts that it can't know, on a CPU.
# benchmarks/agent_data.py writes its data.
stages:
  - name: warm-up
    extends: sft
    policy:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      path: agent-data/search-warm-up.jsonl
      held_out: 0
    algorithm:
      lr: 2e-4
      minibatch_size: 4
    train:
      epochs: 3
    eval:
      episodes: 0
  - name: rl
    extends: agent
    policy:
      model: ${stages.warm-up}
    data:
      path: agent-data/search.jsonl
      held_out: 100
    agent:
      name: search-r1
      tools: [search]
      max_turns: 2
      search: {path: agent-data/documents.jsonl, top_k: 1}
    reward:
      extract: answer_tag
    rollout:
      max_new_tokens: 20
    algorithm:
      lr: 1e-5
      prompts: 8
      group_size: 6
    backend:
      micro_batch_size: 24
    train:
      iterations: 12
