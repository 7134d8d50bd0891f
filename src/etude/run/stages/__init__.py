"""Recipes with `stages:`, whose jobs run in turn and build on each other."""
