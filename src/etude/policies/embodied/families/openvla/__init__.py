"""OpenVLA and OpenVLA-OFT, from their makers' code."""
