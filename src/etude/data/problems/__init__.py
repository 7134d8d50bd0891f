"""Gives rows their meaning: prompts, images, choices, answers, replies and splits."""
