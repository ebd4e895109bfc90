"""Builds a call's result from a program's outputs, and does to the arguments what the code did."""

import enum
from collections.abc import Callable
from operator import is_
from typing import Any

from torch import Tensor

from .arguments import Arguments
from .containers import CONSTANTS, Contents, base_of, contents_of, create, fill
from .graph import Untraceable, Value
from .numbers import Number


class Results:
    """Everything is built in one list, which starts with what the arguments hold.

    A step fills the container at one place of it with the objects at other places.
    """

    def __init__(self, given: int) -> None:
        self.template: list[Any] = [None] * given  # it has the constants
        self.tensor_places: list[int] = []
        self.number_places: list[int] = []
        # Each has a class if it makes a new container, and then has places for contents.
        self.steps: list[tuple[int, Any, Contents]] = []
        self.place_of_result = 0

    def build(self, arguments: Arguments, tensors: list[Tensor], numbers: list[int]) -> Any:
        built = arguments.containers + [x for _, x in arguments.carried]
        built += self.template[len(built) :]
        places = self.tensor_places + self.number_places
        for place, output in zip(places, tensors + numbers, strict=True):
            built[place] = output
        get = built.__getitem__
        for place, cls, (keys, items, names, values) in self.steps:
            if cls is not None:
                built[place] = create(cls, [*map(get, items)])
            fill(built[place], keys, map(get, items), names, map(get, values))
        return built[self.place_of_result]


def _are_same(a: Contents, b: Contents) -> bool:
    return all(len(x) == len(y) and all(map(is_, x, y)) for x, y in zip(a, b, strict=True))


class ResultsReader:
    """Finds the `Results` of a traced call. ``tensors`` and ``numbers`` are then its outputs.

    Args:
        copies: the arguments' containers, as the code is about to get them.
        traced: gives what stands for a proxy in the graph.
        is_old: tells whether an object was there before the call.
        unread: the keys of entries that are left out of any dict.
    """

    def __init__(
        self,
        arguments: Arguments,
        copies: list[Any],
        traced: Callable[[Any], Any],
        is_old: Callable[[Any], bool],
        unread: frozenset[str],
    ) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[Number] = []
        self._traced, self._is_old, self._unread = traced, is_old, unread
        self._before = [(x, contents_of(x)) for x in copies]
        given = [*copies, *(x for _, x in arguments.carried)]
        self._places = {id(x): place for place, x in enumerate(given)}
        self._results = Results(len(given))

    def read(self, result: Any) -> Results:
        self._results.place_of_result = self._place_of(result)
        for place, (x, before) in enumerate(self._before):
            if not _are_same(before, contents_of(x)):
                self._add_step(place, None, x)
        return self._results

    def _add_step(self, place: int, cls: Any, x: Any) -> None:
        keys, items, names, values = contents_of(x)
        if not all(type(key) in CONSTANTS for key in keys):
            raise Untraceable("it returns a dict whose keys are no plain constants")
        for key in self._unread.intersection(keys):
            del items[keys.index(key)]
            keys.remove(key)
        items, values = ([*map(self._place_of, some)] for some in (items, values))
        self._results.steps.append((place, cls, Contents(keys, items, names, values)))

    def _place_of(self, x: Any) -> int:
        if id(x) in self._places:
            return self._places[id(x)]
        results, cls = self._results, type(x)
        place = self._places[id(x)] = len(results.template)
        results.template.append(None)
        if (
            cls in CONSTANTS
            or cls is float
            or issubclass(cls, (type, enum.Enum))
            or self._is_old(x)
        ):
            results.template[place] = x
        elif isinstance(output := self._traced(x), Value):
            self.tensors.append(x)
            results.tensor_places.append(place)
        elif isinstance(output, Number) and isinstance(output.example, int):
            self.numbers.append(output)
            results.number_places.append(place)
        elif output is not x:  # a symbolic float, whose value is guarded instead
            results.template[place] = x.node.guard_float()
        elif base_of(cls) is None:  # type: ignore[arg-type]
            raise Untraceable(f"it returns a {cls.__name__}, which a program cannot build")
        else:
            self._add_step(place, cls, x)
        return place
