"""Hardware, and the safety that every command to it passes through. It needs no torch."""
