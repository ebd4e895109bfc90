"""Watches a call line by line, and takes a snapshot of all that it can read, before it reads it.

It starts from the module and from the globals that each line names, and follows the attributes that
any line has named so far. So the snapshot holds afterwards only if the call has had no effects. And
while it holds, the code would take the same steps again, but for its guards.
"""

import builtins
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .lines import Line, lines_of
from .opaque import BEHIND_THE_TRACER
from .reach import Reach

_PACKAGE, _TORCH = Path(__file__).parents[2], Path(torch.__file__).parent
# The tracer's own code, and torch's tables of operators, which fill up as they are used.
_UNWATCHED = tuple(
    map(
        str,
        [
            _PACKAGE / "program",
            _PACKAGE / "exactness",
            _TORCH / "_ops.py",
            _TORCH / "jit" / "_builtins.py",
        ],
    )
)
# What this calls is the body of an operator, which a program would call too.
_OPERATORS_IN_PYTHON = str(_TORCH / "_library")


class Recorder:
    """``reason`` says why the call cannot be a program, if it cannot."""

    def __init__(self, module: nn.Module, others: Iterable[Any]) -> None:
        self.reason: str | None = None
        self.reach = Reach(module, self.refuse)
        self.snapshot = self.reach.snapshot
        self._codes: dict[int, CodeType] = {}
        self._is_in_operator = False
        self._lines_seen: set[tuple[int, int]] = set()
        self.reach.visit([module, Tensor, *others])

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, was_collecting = sys.gettrace(), gc.isenabled()
        try:
            gc.disable()  # or its callbacks and finalizers would count as the call's code
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(before)
            if was_collecting:
                gc.enable()
        for setting in self.reach.settings:  # only now, since the code may change one for a while
            self.snapshot.add_getter(setting)
        if not self.snapshot.holds():
            name = self.snapshot.changed_name()
            self.refuse(f"its code changes {repr(name) if name else 'an object that outlives it'}")

    def _on_call(self, frame: FrameType, _event: str, _: Any) -> Any:
        code = frame.f_code
        if self.reason or self._is_in_operator:
            return None
        if code.co_filename.startswith(_OPERATORS_IN_PYTHON):
            self._is_in_operator = True
            return self._on_step_of_operator
        if code.co_filename.startswith(_UNWATCHED):
            return None
        if id(code) not in self._codes:
            self._codes[id(code)] = code
            self.reach.add_code(code)
            self.reach.add_names([code.co_name])  # Python calls some methods for its operators
        return self._on_line

    def _on_step_of_operator(self, _frame: FrameType, event: str, _: Any) -> Any:
        self._is_in_operator = event != "return"
        return self._on_step_of_operator

    def _on_line(self, frame: FrameType, _event: str, _: Any) -> Any:
        place = id(frame.f_code), frame.f_lineno
        if place not in self._lines_seen:
            self._lines_seen.add(place)
            if line := lines_of(frame.f_code).get(frame.f_lineno):
                self._read(line, frame)
        return self._on_line

    def _read(self, line: Line, frame: FrameType) -> None:
        namespace, look_up = frame.f_globals, self.reach.look_up
        if hidden := line.attributes & BEHIND_THE_TRACER:
            self.refuse(f"it uses a tensor's {min(hidden)}")
        found = [look_up(namespace, name) for name in line.globals]
        found += [look_up(vars(builtins), name) for name in line.globals - namespace.keys()]
        for name in line.imports:
            name = resolve_name(name, namespace.get("__package__"))
            found += [look_up(sys.modules, each) for each in (name, name.partition(".")[0])]
        # A Python module is searched only for this line's names. Any others would lead everywhere.
        names = {*line.attributes, *(frame.f_code.co_names if line.imports else ())}
        modules: set[ModuleType] = set()
        for x in found:
            if isinstance(x, ModuleType) and x not in modules:
                modules.add(x)
                found += [look_up(vars(x), name) for name in names & vars(x).keys()]
        self.reach.visit(x for x in found if not isinstance(x, ModuleType))
        self.reach.add_names(line.attributes)
