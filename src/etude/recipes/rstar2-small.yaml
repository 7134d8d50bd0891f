# Teach SmolLM2-135M-Instruct to run Python, with resample-on-correct, on a CPU.
# benchmarks/agent_data.py writes its data.
stages:
  - name: warm-up
    extends: sft
    policy:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
    data:
      path: agent-data/code-warm-up.jsonl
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
      path: agent-data/code.jsonl
      held_out: 100
    agent:
      name: rstar2
      tools: [python]
      max_turns: 2
    reward:
      extract: answer_tag
    rollout:
      max_new_tokens: 48
    algorithm:
      name: grpo-roc
      lr: 1e-5
      prompts: 6
      group_size: 8
      keep: 4
    backend:
      micro_batch_size: 24
    train:
      iterations: 12
