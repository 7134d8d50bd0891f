# Teach SmolLM2-135M-Instruct to lead a team of its own copies that fills in a table, on a CPU.
# benchmarks/agent_data.py writes its data.
stages:
  - name: warm-up
    extends: sft
    policy:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      path: agent-data/team-warm-up.jsonl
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
      path: agent-data/team.jsonl
      held_out: 60
    agent:
      name: wideseek
      tools: [search]
      max_turns: 2
      max_agents: 3
      concurrency: 36
      search: {path: agent-data/documents.jsonl, top_k: 1}
    reward:
      name: table
    rollout:
      max_new_tokens: 72
      temperature: 0.8
    algorithm:
      lr: 1e-5
      prompts: 6
      group_size: 6
      average: agent
    backend:
      micro_batch_size: 3
    train:
      iterations: 8
