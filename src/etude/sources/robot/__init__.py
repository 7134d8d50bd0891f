"""Episodes on a robot: for a learner that works meanwhile, for labels, and for a score."""
