"""Serves a control or embodied policy, by the protocol of openpi and by plain HTTP."""
