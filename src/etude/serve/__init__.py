"""Serves a model to an editor, and learns from what its user accepts."""
