"""One driver for each kind of camera."""
