"""Learning to follow instructions with a body: from recordings, labels and rewards."""
