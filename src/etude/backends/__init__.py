"""How losses become new weights."""
