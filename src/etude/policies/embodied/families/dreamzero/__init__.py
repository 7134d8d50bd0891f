"""DreamZero, from its makers' code."""
