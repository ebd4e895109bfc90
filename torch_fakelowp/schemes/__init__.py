"""The kinds of arithmetic that a layer can use, and their options."""
