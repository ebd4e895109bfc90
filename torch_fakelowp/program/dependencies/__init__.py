"""Finds all that a trace depends on besides its arguments, and checks it before each call."""
