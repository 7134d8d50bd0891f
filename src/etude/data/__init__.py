"""Prompt files and generated tasks."""
