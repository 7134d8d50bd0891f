"""Experience of embodied policies: whole episodes, recorded frames, and labels."""
