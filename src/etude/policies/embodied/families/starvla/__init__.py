"""StarVLA, from its makers' code."""
