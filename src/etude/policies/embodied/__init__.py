"""Policies that see images, read an instruction and emit chunks of actions."""
