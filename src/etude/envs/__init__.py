"""Vectorised environments. Nothing here imports torch, so workers start quickly."""
