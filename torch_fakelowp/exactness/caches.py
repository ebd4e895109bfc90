"""Finds the caches that a fused module shares with every other module of its class.

DETR and its relatives keep their table of positions in one. Whichever model ran first would
otherwise decide the last bits of both.
"""

import inspect
from functools import cache
from typing import Any


@cache
def shared_caches(cls: Any) -> tuple[Any, ...]:
    """Of its static and class methods. transformers wraps each cache in a function of its own."""
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = [m.__func__ for m in members if isinstance(m, (staticmethod, classmethod))]
    wrapped = [
        inner
        for function in filter(inspect.isfunction, functions)
        if hasattr(function, "__wrapped__")
        for inner in inspect.getclosurevars(function).nonlocals.values()
    ]
    return tuple(each for each in (*functions, *wrapped) if hasattr(each, "cache_clear"))
