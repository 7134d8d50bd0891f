"""Builds the parts, hands them to each other, and keeps the run folder."""
