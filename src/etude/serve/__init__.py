"""Serves a policy to robots, or a model to an editor from whose user it learns."""
