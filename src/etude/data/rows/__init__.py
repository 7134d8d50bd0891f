"""Finds data files and reads their rows, whatever those mean."""
