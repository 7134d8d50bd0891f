"""Learning to answer prompts with a language model."""
