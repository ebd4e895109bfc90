"""Runs a copy of a model on the user's data, to learn what its layers' inputs look like."""
