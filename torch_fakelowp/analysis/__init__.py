"""Measures what conversion does to a model."""
