"""Follows references from the objects that a call starts with, and puts each in a snapshot.

An object is *named* if the call's code has a name for each step of the way to it. One step further
lie the objects that a computed name could still reach, as in ``getattr(self, f"scale_{i}")``. They
are in the snapshot too, but one that is written in C is no reason to refuse the call.
"""

import gc
import numbers
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph import PLAIN_TENSORS, is_dense
from . import opaque
from .snapshot import MISSING, Snapshot

Found = list[tuple[Any, bool]]  # each with whether it is named


class Unwatched:
    """The base of our own objects that are found on a module, and change with each call."""


class _Member(NamedTuple):
    """Of a Python module, which gets into the snapshot only once it is named."""

    namespace: dict[str, Any]
    name: str


_OPERATORS = (
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    torch._ops._OpNamespace,
    torch._ops._Ops,
)
_CONSTANTS = (type(None), str, bytes, numbers.Number, Unwatched, *_OPERATORS)
# Their objects describe classes and functions, and nobody changes them.
_DESCRIPTIONS = frozenset({"dataclasses", "inspect", "typing"})
_MUTABLE = (list, set, deque, CellType)
_DICT_VIEWS = (MappingProxyType, *map(type, (vars().keys(), vars().values(), vars().items())))
_IMMUTABLE = (
    tuple,
    frozenset,
    MethodType,
    BuiltinFunctionType,
    property,
    staticmethod,
    classmethod,
    partial,
    *_DICT_VIEWS,
)
# Every module has these, and its code would name any that it reads.
_STOCK_ATTRIBUTES = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}


class Reach:
    """``tensors`` has the weights by id. ``refuse`` is told of what a trace cannot vouch for."""

    def __init__(self, root: nn.Module, refuse: Callable[[str], None]) -> None:
        self.snapshot = Snapshot()
        self.tensors: dict[int, Tensor] = {}
        self.settings: list[Any] = []  # functions that read one of torch's
        self._root, self._refuse = id(root), refuse
        self._seen: dict[int, tuple[Any, bool]] = {}
        self._watched_names: set[tuple[int, str]] = set()
        # The keys are names, and the ids of the code objects that have run.
        self._reached: set[str | int] = {"forward", "_fakelowp_forward", "__call__", "__getattr__"}
        self._waiting: dict[str | int, list[Any]] = defaultdict(list)
        self._strings: dict[str, set[str]] = defaultdict(set)  # the values of each attribute

    def has_seen(self, x: Any) -> bool:
        return id(x) in self._seen

    def has_name(self, name: str) -> bool:
        return name in self._reached

    def look_up(self, namespace: dict[str, Any], name: str) -> Any:
        if (id(namespace), name) not in self._watched_names:
            self._watched_names.add((id(namespace), name))
            self.snapshot.add_name(namespace, name)
        return namespace.get(name)

    def add_names(self, names: Iterable[str]) -> None:
        for name in names:
            self._reached.add(name)
            self._follow(self._waiting.pop(name, []))

    def add_computed_names(self, pieces: Iterable[str], attributes: Iterable[str]) -> None:
        """Those that ``f"scale_{i}"`` may give, and those that ``self.key`` does."""
        ends, waiting = tuple(pieces), [name for name in self._waiting if isinstance(name, str)]
        self.add_names(name for name in waiting if name.startswith(ends) or name.endswith(ends))
        self.add_names([name for each in attributes for name in self._strings[each]])

    def add_code(self, code: CodeType) -> None:
        self._reached.add(id(code))
        for function in self._waiting.pop(id(code), ()):
            self.visit(self._open_function(function))

    def visit(self, named: Iterable[Any]) -> None:
        self._follow([(x, True) for x in named])

    def _follow(self, queue: Found) -> None:
        while queue:
            x, is_named = queue.pop()
            if (
                issubclass(type(x), _CONSTANTS)
                or type(x).__module__ in _DESCRIPTIONS
                or x is sys.modules
            ):
                continue
            _, was_named = self._seen.get(id(x), (None, None))
            if was_named is None or is_named > was_named:
                self._seen[id(x)] = x, is_named
                queue += self._open(x, is_named, was_named is None)

    def _open(self, x: Any, is_named: bool, is_new: bool) -> Found:
        """Puts a new object in the snapshot, and returns those to which it leads."""
        cls = type(x)
        if cls is _Member:
            return [(self.look_up(*x), True)]
        if issubclass(cls, type):
            return self._open_class(x, is_named, is_new)
        if issubclass(cls, ModuleType):
            if is_new:
                self.snapshot.add_dict(vars(x))
            return self._attributes(_members_of(x), True) if is_named else []
        if cls is MethodType and isinstance(x.__self__, Unwatched):
            return []
        contents = self._contents(x, self.snapshot if is_new else Snapshot(), is_new)
        if contents is None:
            if reason := is_named and opaque.objection_to(x):
                self._refuse(reason)
            elif is_named and opaque.is_torch_setting(x):
                self.settings.append(x)
            return []
        # A class in a container is usually a key of a registry, or is there for `isinstance`.
        found = [(item, is_named and not isinstance(item, type)) for item in contents]
        return [*found, (cls, is_named), *self._open_instance(x, is_named, is_new)]

    def _contents(self, x: Any, snapshot: Snapshot, is_new: bool) -> Iterable[Any] | None:
        """All but its attributes, or ``None`` if it is written in C and shows nothing."""
        cls: Any = type(x)
        if issubclass(cls, dict):
            snapshot.add_dict(x)
            if issubclass(cls, OrderedDict) and dict.__len__(x) > 1:
                snapshot.add_container(x)  # which keeps its order apart from its entries
            return [*dict.keys(x), *dict.values(x)]
        if issubclass(cls, Tensor):
            if cls in PLAIN_TENSORS and x.is_cpu and is_dense(x):
                self.tensors[id(x)] = x
            return ()
        if cls is FunctionType:
            if id(x.__code__) in self._reached:
                return self._open_function(x)
            self._waiting[id(x.__code__)] += [x] * is_new
            return ()
        if issubclass(cls, weakref.ref):
            return [x()]
        if cls is ContextVar:
            snapshot.add_getter(partial(x.get, MISSING))
            return [x.get(MISSING)]
        if issubclass(cls, threading.local):  # whose dict is another one on each thread
            snapshot.add_getter(lambda: tuple(vars(x)))
            for name in vars(x):
                snapshot.add_getter(partial(getattr, x, name, MISSING))
            return list(vars(x).values())
        if cls is BuiltinFunctionType and not opaque.is_method_of_an_object(x):
            return None
        if issubclass(cls, _IMMUTABLE):
            return gc.get_referents(x)
        if opaque.has_state_in_c(cls) and not issubclass(cls, (*_MUTABLE, BaseException)):
            return None
        if issubclass(cls, _MUTABLE) or opaque.count_slots(cls):
            snapshot.add_container(x)
            return gc.get_referents(x)
        return ()

    def _open_function(self, function: FunctionType) -> list[Any]:
        """Only once it runs, since most that can be reached never do."""
        self.snapshot.add_function(function)
        return [function.__defaults__, function.__kwdefaults__, function.__closure__]

    def _open_instance(self, x: Any, is_named: bool, is_new: bool) -> Found:
        cls = type(x)
        if not cls.__dictoffset__ or issubclass(cls, threading.local):
            return []
        if cls is OrderedDict and not vars(x):  # a model has thousands, for its hooks
            return []
        if is_new:
            self.snapshot.add_dict(vars(x))
        if cls is FunctionType or cls in PLAIN_TENSORS:  # most have no attributes of their own
            if not vars(x).keys() - {"__wrapped__", "_is_hf_initialized"}:
                return []
        elif is_new and id(x) != self._root:  # which its own programs must not keep alive
            self.snapshot.add_instance(x)
        others = vars(x).keys() - _STOCK_ATTRIBUTES if is_named or isinstance(x, nn.Module) else ()
        return [*((vars(x)[name], False) for name in others), *self._attributes(vars(x), is_named)]

    def _open_class(self, cls: type, is_named: bool, is_new: bool) -> Found:
        if is_named and not opaque.is_pure_class(cls):
            self._refuse(f"it uses {cls.__name__}, whose state a trace cannot see")
        if not opaque.is_open_to_change(cls):
            return []
        (members,) = gc.get_referents(vars(cls))  # the dict behind the read-only view
        if is_new:
            self.snapshot.add_dict(members)
        data = [
            x
            for name, x in members.items()
            if isinstance(x, (dict, list, set, Tensor)) and not name.startswith("__")
        ]
        bases = [(base, is_named) for base in cls.__bases__]
        return [*bases, *((x, False) for x in data), *self._attributes(members, is_named)]

    def _attributes(self, members: dict[str, Any], is_named: bool) -> Found:
        """Those whose names the code has used already. The others wait for that."""
        found: Found = []
        for name, value in list(members.items()):
            (found if name in self._reached else self._waiting[name]).append((value, is_named))
            if type(value) is str:
                self._strings[name].add(value)
        return found


def _members_of(module: ModuleType) -> dict[str, _Member]:
    """Less the other packages that it imports, which would lead everywhere."""
    return {
        name: _Member(vars(module), name)
        for name, x in list(vars(module).items())
        if not isinstance(x, ModuleType) or x.__name__ == f"{module.__name__}.{name}"
    }
