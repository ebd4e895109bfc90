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
from operator import attrgetter
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .lines import Line, lines_of
from .opaque import BEHIND_THE_TRACER
from .reach import Reach

_PACKAGE, _TORCH = Path(__file__).parents[2], Path(torch.__file__).parent
# The tracer's own code, and torch's tables of operators, which fill up as they are used. Once
# torch.compile has run, it also lists every new module, and a program would keep them all alive.
_UNWATCHED = tuple(
    map(
        str,
        [
            _PACKAGE / "program",
            _PACKAGE / "exactness",
            _TORCH / "_dynamo" / "mutation_guard.py",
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
        while self.reach.settings:  # only now, since the code may change one for a while
            self.snapshot.add_getter(self.reach.settings.pop())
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
        reach, namespace = self.reach, frame.f_globals
        names = line.attributes | line.strings  # a string may be given to getattr
        if hidden := names & BEHIND_THE_TRACER:
            self.refuse(f"it uses a tensor's {min(hidden)}")
        for name, *attributes in line.chains:
            x = reach.look_up(namespace, name)
            x = x if name in namespace else reach.look_up(vars(builtins), name)
            while isinstance(x, ModuleType) and attributes:
                x = reach.look_up(vars(x), attributes.pop(0))
            if isinstance(x, torch._ops._OpNamespace):  # which fills up as operators are used
                continue
            if isinstance(x, ModuleType) and x.__name__.partition(".")[0] == "torch":
                self.snapshot.add_dict(vars(x))
                self._search([x], line.strings)
            else:
                reach.visit([x])
            if x is getattr or x is attrgetter:
                reach.add_computed_names(line.strings, line.attributes)
        for name in line.imports:
            name = resolve_name(name, namespace.get("__package__"))
            found = [reach.look_up(sys.modules, each) for each in (name, name.partition(".")[0])]
            self._search(found, {*frame.f_code.co_names})
        reach.add_names(names)

    def _search(self, found: list[Any], names: set[str]) -> None:
        """Searches Python modules only for these names, since all would lead everywhere."""
        modules: set[ModuleType] = set()
        for x in found:
            if isinstance(x, ModuleType) and x not in modules:
                modules.add(x)
                found += [self.reach.look_up(vars(x), name) for name in names & vars(x).keys()]
        self.reach.visit(x for x in found if not isinstance(x, ModuleType))
