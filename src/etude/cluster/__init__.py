"""Runs the parts of a job as processes on the nodes of a cluster."""
