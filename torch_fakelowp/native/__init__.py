"""The compiled library: loading it, the shapes of its results, and packed headers."""

from . import shapes  # noqa: F401  (registers them)
