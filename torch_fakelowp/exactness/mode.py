"""Turns the exact mode on and off for a thread."""

import ctypes
import threading
from functools import partial
from typing import Any

import torch

from ..native.library import library_path
from .compiling import constant_result
from .graphs import last_exported_node, use_twins_after

_library = ctypes.PyDLL(library_path())


def native_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((f"fakelowp_{name}", _library))


is_exact = native_function("is_exact", ctypes.c_bool)
set_exact = native_function("set_exact", None, ctypes.c_bool)
count_notes = native_function("count_notes", ctypes.c_int64)
_inexact_since = native_function("inexact_since", ctypes.c_char_p, ctypes.c_int64)


def inexact_since(count: int) -> list[str]:
    """The operators that have run as torch has them since `count_notes` gave this."""
    return _inexact_since(count).decode().split()


def _unpack_in_mode(unpack: Any, packed: Any) -> Any:
    with exact():
        return unpack(packed)


@ctypes.CFUNCTYPE(None)
def _wrap_saving_hooks() -> None:
    """The library calls this, so that a checkpointed function is run again as it was run first."""
    hooks: Any = torch._C._autograd
    pack, unpack = hooks._top_saved_tensors_default_hooks(False)
    if getattr(unpack, "func", None) is not _unpack_in_mode:
        hooks._pop_saved_tensors_default_hooks()
        hooks._push_saved_tensors_default_hooks(pack, partial(_unpack_in_mode, unpack))


native_function("on_saving_hooks", None, type(_wrap_saving_hooks))(_wrap_saving_hooks)


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[bool, Any]] = []


_scopes = _Scopes()


@torch.fx.node.has_side_effect
def _enter() -> None:
    _scopes.open.append((is_exact(), last_exported_node()))
    set_exact(True)


@torch.fx.node.has_side_effect
def _leave() -> None:
    was_exact, start = _scopes.open.pop()
    set_exact(was_exact)
    use_twins_after(start)


@constant_result
def _allow_in_graph() -> None:
    """Dynamo then puts the two calls in its graph, and its backend traces what lies between them
    in the mode."""
    torch.compiler.allow_in_graph([_enter, _leave])


class exact:
    """Within it, on this thread, torch's floating-point CPU operators give the same bits on every
    CPU, thread count and batch. Gradients work, and are torch's.

    An operator without an exact form runs as torch has it, and is listed in `inexact`.
    """

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._starts: dict[int, list[int]] = {}  # by thread, the count of notes at each entry

    @property
    def inexact(self) -> list[str]:
        """The names of those operators so far, in alphabetical order."""
        if starts := self._starts.get(threading.get_ident()):
            self._found.update(inexact_since(starts[0]))
        return sorted(self._found)

    def __enter__(self) -> "exact":
        if torch.compiler.is_dynamo_compiling():
            _allow_in_graph()
        else:
            self._starts.setdefault(threading.get_ident(), []).append(count_notes())
        _enter()
        return self

    def __exit__(self, *_: object) -> None:
        _leave()
        if not torch.compiler.is_dynamo_compiling():
            self._found.update(inexact_since(self._starts[threading.get_ident()].pop()))
