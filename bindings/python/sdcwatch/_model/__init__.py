"""Finds the models that a job trains, works out which ranks hold what, and attaches the hooks."""
