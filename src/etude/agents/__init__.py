"""Agents: functions that talk to the policy and to tools, and what records their tokens."""
