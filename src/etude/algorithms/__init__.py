"""The maths: targets, advantages and losses."""
