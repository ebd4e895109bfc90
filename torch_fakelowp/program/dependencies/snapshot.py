"""The objects that a call has read, as they were then. Everything is compared by identity."""

import ctypes
import gc
import struct
import sys
from array import array
from collections.abc import Callable, Iterable
from ctypes import c_bool, c_size_t, c_void_p
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any

from ...exactness.mode import native_function

MISSING = object()
_SEPARATOR = (MISSING,)
_parts_of_function = attrgetter("__code__", "__defaults__", "__kwdefaults__")

# See csrc/ops/program/dicts.cpp.
_dicts_hold = native_function("dicts_hold", c_bool, c_void_p, c_void_p, c_size_t, c_size_t)
_instances_hold = native_function("instances_hold", c_bool, *[c_void_p] * 3, c_size_t, c_size_t)
_NEXT, _GET_DICT, _RELEASE = (
    ctypes.cast(ctypes.pythonapi[name], c_void_p)
    for name in ("PyDict_Next", "PyObject_GenericGetDict", "Py_DecRef")
)
# An object's header ends with its class. In a dict, its length and its version follow.
_TYPE_OFFSET = object.__basicsize__ - struct.calcsize("P")
_VERSION_OFFSET = object.__basicsize__ + struct.calcsize("n") if sys.version_info < (3, 13) else 0


class Snapshot:
    """`holds` runs before every call, so each kind of object is checked in one loop in C."""

    def __init__(self) -> None:
        self.dicts: list[tuple[dict[Any, Any], list[Any]]] = []
        self._watched_dicts, self._instances = array("Q"), array("Q")
        self._kept: list[Any] = []  # so that the addresses in those two stay in use
        self._getters: list[tuple[Callable[[], Any], Any]] = []
        self._functions: list[Any] = []
        self._containers: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._before: dict[str, list[Any]] = {kind: [] for kind in self._now()}

    def _now(self) -> dict[str, Iterable[Any]]:
        return {
            "functions": chain.from_iterable(map(_parts_of_function, self._functions)),
            "names": map(dict.get, self._namespaces, self._names, repeat(MISSING)),
            "containers": gc.get_referents(*self._containers),
        }

    def add_dict(self, entries: dict[Any, Any]) -> None:
        contents = list(chain.from_iterable(dict.items(entries)))
        self.dicts.append((entries, contents))
        self._kept.append(addresses := array("Q", [*map(id, contents), 0]))
        self._watched_dicts.extend((id(entries), addresses.buffer_info()[0], 0))

    def add_instance(self, instance: Any) -> None:
        """Only its class, and which dict it has."""
        parts = instance, type(instance), vars(instance)
        self._kept.append(parts)
        self._instances.extend(map(id, parts))

    def add_function(self, function: Any) -> None:
        self._functions.append(function)
        self._before["functions"] += _parts_of_function(function)

    def add_name(self, namespace: dict[str, Any], name: str) -> None:
        self._namespaces.append(namespace)
        self._names.append(name)
        self._before["names"].append(namespace.get(name, MISSING))

    def add_container(self, container: Any) -> None:
        """Anything that shows its contents to the garbage collector, such as a list or a cell."""
        if type(container).__dictoffset__:
            vars(container)  # which Python makes at its first use, and then shows too
        self._containers += container, _SEPARATOR
        self._before["containers"] += gc.get_referents(container, _SEPARATOR)

    def add_getter(self, getter: Callable[[], Any]) -> None:
        self._getters.append((getter, getter()))

    def replace_values(self, replacement_of: Callable[[Any], Any]) -> None:
        """Those of attributes, globals and lists."""
        places: list[tuple[Any, Any, Any]] = [
            *zip(self._namespaces, self._names, self._now()["names"], strict=True),
            *((x, *entry) for x, _ in self.dicts for entry in dict.items(x)),
            *((x, *entry) for x in self._containers if type(x) is list for entry in enumerate(x)),
        ]
        for container, key, value in places:
            if (replacement := replacement_of(value)) is not value:
                container[key] = replacement

    def changed_name(self) -> str | None:
        """That of an attribute or a global, if one is among the changes."""
        for entries, before in self.dicts:
            old = dict(zip(before[::2], before[1::2], strict=True))
            for key in old.keys() | dict.keys(entries):
                is_new = dict.get(entries, key, MISSING) is not old.get(key, MISSING)
                if is_new and isinstance(key, str):
                    return key
        now = zip(self._names, self._now()["names"], self._before["names"], strict=True)
        return next((name for name, new, old in now if new is not old), None)

    def holds(self) -> bool:
        (dicts, _), (instances, words) = (
            self._watched_dicts.buffer_info(),
            self._instances.buffer_info(),
        )
        if not _dicts_hold(_NEXT, dicts, len(self.dicts), _VERSION_OFFSET):
            return False
        if not _instances_hold(_GET_DICT, _RELEASE, instances, words // 3, _TYPE_OFFSET):
            return False
        for getter, before in self._getters:
            now = getter()
            if now is not before and (type(before) not in (int, str, tuple) or now != before):
                return False
        return all(map(all, map(map, repeat(is_), self._now().values(), self._before.values())))
