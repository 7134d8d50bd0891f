"""Writes a policy as one ONNX graph, from raw observations to the actions that are executed."""
