# Train an agent that calls tools: set policy.model, data.path and agent.tools.
extends: grpo
agent:
  name: tools
algorithm:
  average: token
