"""The compiled library: loading it, the shapes of its results, and packed headers."""
