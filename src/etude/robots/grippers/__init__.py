"""One driver for each gripper that is not part of an arm."""
