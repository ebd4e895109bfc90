"""The modules that stand in for float ones."""
