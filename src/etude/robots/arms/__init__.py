"""One driver for each arm."""
