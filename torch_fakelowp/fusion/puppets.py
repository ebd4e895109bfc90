"""Copies of modules, on which their code can be tried without changing the real ones."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..conversion.references import BOOKKEEPING
from ..exactness.forward import attributes_without_mode

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def attributes_of(module: nn.Module) -> list[str]:
    """The names of those that a proof may rest on."""
    return [
        "training",
        *(n for n in attributes_without_mode(module) if n not in BOOKKEEPING and n != "_verdict"),
    ]


def live_views(value: Any, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """What each container in ``value`` holds, at any depth, in a form that shows later changes."""
    if isinstance(value, (list, tuple, set, deque, dict)) and id(value) not in outer:
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, tuple):
            yield items
        for item in items:
            yield from live_views(item, (*outer, id(value)))


def _is_record(value: Any) -> bool:
    """Such as a config or a namespace."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)


class Puppets:
    """A puppet holds ``symbol(tensor)`` for each tensor. Calling it runs ``call(module, ...)``."""

    def __init__(self, symbol: Callable[[Tensor], Tensor], call: Callable[..., Any]) -> None:
        self._symbol, self._call = symbol, call
        self._copies: dict[int, Any] = {}
        self._watched: list[tuple[Any, list[Any]]] = []

    def of(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._of_module(value)
        if isinstance(value, Tensor):
            return self._symbol(value)
        if type(value) is tuple:
            return tuple(map(self.of, value))
        if not isinstance(value, (list, set, deque, dict)) and not _is_record(value):
            return value
        twin = self._copies[id(value)] = copy.copy(value)
        if isinstance(value, (dict, list, deque)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if (other := self.of(item)) is not item:
                    twin[key] = other
        views = live_views(twin) if isinstance(twin, (list, set, deque, dict)) else None
        self._watch(next(views) if views else vars(twin).values())
        return twin

    def _of_module(self, module: nn.Module) -> Any:
        own = attributes_without_mode(module)
        puppet = self._copies[id(module)] = object.__new__(type(module))
        vars(puppet).update(own, _compiled_call_impl=None, _call_impl=partial(self._call, module))
        names = chain(attributes_of(module), _REGISTRIES)
        vars(puppet).update({name: self.of(own[name]) for name in names}, training=False)
        self._watch(vars(puppet).values())
        return puppet

    def _watch(self, view: Any) -> None:
        self._watched.append((view, list(view)))

    def have_changed(self) -> bool:
        return any(
            len(now) != len(before) or not all(map(is_, now, before))
            for now, before in self._watched
        )
