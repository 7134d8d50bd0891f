"""GR00T N1.5 and N1.6, from NVIDIA's own code."""
