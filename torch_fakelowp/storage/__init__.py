"""Saves a converted model to one file, and loads it."""
