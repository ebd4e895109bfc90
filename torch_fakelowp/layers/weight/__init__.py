"""The ``.weight`` of a packed layer: a frozen parameter that can be used as a float one is."""
