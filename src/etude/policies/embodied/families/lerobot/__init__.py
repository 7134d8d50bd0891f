"""The policy families that lerobot 0.7.1 maintains."""
