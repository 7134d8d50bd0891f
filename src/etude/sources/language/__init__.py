"""Batches of tokens: sampled answers, and examples to imitate."""
