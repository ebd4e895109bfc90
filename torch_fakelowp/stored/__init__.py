"""All that exists only so that the files of earlier releases open. Importing this registers it."""

from . import pickles, roles, states  # noqa: F401
