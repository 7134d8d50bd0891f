"""Environments, models and helpers that tests share."""
