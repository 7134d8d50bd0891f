"""`etude train --sweep`: a run for each point of a grid of settings."""
