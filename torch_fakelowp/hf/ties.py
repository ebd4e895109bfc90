"""The weights that transformers ties together."""

from typing import Any


def tied_keys(model: Any) -> list[list[str]]:
    """Each set of them, with the one that the others are tied to first."""
    by_source: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        by_source.setdefault(source, [source]).append(target)
    return list(by_source.values())
