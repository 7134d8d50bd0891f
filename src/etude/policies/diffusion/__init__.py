"""Pipelines of `diffusers` that turn a prompt into an image or a video."""
