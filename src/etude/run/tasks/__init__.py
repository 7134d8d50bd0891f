"""What is being learned: a control problem or a set of prompts."""
