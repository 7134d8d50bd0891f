"""One driver for each device by which a person moves an arm."""
