"""Reads and builds tuples, lists, dicts and plain objects, without running their classes' code."""

import enum
from collections import OrderedDict, defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import nn

from .dependencies.opaque import count_slots, has_state_in_c, is_open_to_change

# A float is not among them, since two that are equal may differ in the sign of a zero.
CONSTANTS = frozenset(
    {type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.memory_format}
)


class Contents(NamedTuple):
    keys: Any  # of a dict
    items: Any
    names: Any  # of the attributes
    values: Any


@lru_cache(maxsize=1024)
def base_of(cls: Any) -> Any:
    """The type that stores such a container's items, or ``None`` if it is no container."""
    if issubclass(cls, (nn.Module, enum.Enum)) or count_slots(cls):
        return None
    base = next((b for b in (tuple, list, OrderedDict, dict) if issubclass(cls, b)), object)
    if base is object:
        return None if has_state_in_c(cls) or not cls.__dictoffset__ else base
    # Other subclasses in C may have more than their items.
    return base if base is tuple or cls is defaultdict or _base_in_c(cls) is base else None


def contents_of(x: Any) -> Contents:
    cls: Any = type(x)
    base, attributes = base_of(cls), vars(x) if cls.__dictoffset__ else {}
    if cls is defaultdict:
        attributes = {"default_factory": x.default_factory}
    is_mapping = base in (dict, OrderedDict)
    items = base.values(x) if is_mapping else () if base is object else base.__iter__(x)
    keys = base.keys(x) if is_mapping else ()
    return Contents([*keys], [*items], [*attributes], [*attributes.values()])


@lru_cache(maxsize=1024)
def _base_in_c(cls: Any) -> Any:
    return next(base for base in cls.__mro__ if not is_open_to_change(base))


def create(cls: Any, items: list[Any]) -> Any:
    """Only a tuple gets its items here. The others get them from `fill`."""
    if not issubclass(cls, tuple):
        return _base_in_c(cls).__new__(cls)
    is_in_c = cls is torch.Size or hasattr(cls, "n_fields")
    return cls(items) if is_in_c else tuple.__new__(cls, items)


def fill(x: Any, keys: Any, items: Any, names: Any, values: Any) -> None:
    cls: Any = type(x)
    base = base_of(cls)
    if base is list:
        list.__setitem__(x, slice(None), items)
    elif base is dict or base is OrderedDict:
        base.clear(x)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(x, key, item)
    if cls is defaultdict:
        (x.default_factory,) = values
    elif cls.__dictoffset__:
        # In this order, Ctrl-C cannot leave the object empty.
        x.__dict__.update(zip(names, values, strict=True))
        for name in x.__dict__.keys() - names if len(x.__dict__) > len(names) else ():
            del x.__dict__[name]
