"""Decides for each call of a module whether it runs as a program, runs as Python, or is traced.

Of the calls with one signature, the first three run as Python, the fourth is traced, and later ones
run its program. Calls that no program takes wait for a trace in the same way. That wait grows after
a failed trace and after the first one, and shrinks again while programs are running.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..exactness.mode import native_function
from .arguments import Arguments
from .dependencies.snapshot import Snapshot
from .exported import trace_fused
from .graph import Untraceable
from .program import Missed, Program
from .tracing import Tracing

_FIRST_WAIT = 3
_MOST_PROGRAMS = 6  # for one signature
_MOST_SIGNATURES = 32
_BREAK_EVEN_CALLS = 64  # of a program, which save about as much time as its trace took
_CALLS_BEFORE_CHILDREN = 8  # as Python in a row, after which a module's children try for programs
_WARMING = "it is not traced yet"

_is_unobserved = native_function("is_unobserved", ctypes.c_bool)
# Each function gets the arguments of a call, and a list for what to do after it. For a call within
# another, that is None. hf/cache.py adds one.
PREPARERS: list[Callable[[tuple[Any, ...], list[Callable[[], None]] | None], None]] = []


class _Thread(threading.local):
    depth = 0
    # While a module may still get a program, its children run as Python.
    allows_programs = True
    prepares = False  # which the outermost call decides, so that its trace does as its run does
    unread: frozenset[str] = frozenset()


_thread = _Thread()


@contextmanager
def leaving_out(*keys: str) -> Iterator[None]:
    """Says that nothing will read these entries of the dict that a fused model returns."""
    before, _thread.unread = _thread.unread, frozenset(keys)
    try:
        yield
    finally:
        _thread.unread = before


@contextmanager
def as_python() -> Iterator[None]:
    """Within it, fused models run no programs, so that a test can compare the two."""
    before, _thread.allows_programs = _thread.allows_programs, False
    try:
        yield
    finally:
        _thread.allows_programs = before


@dataclass
class _Signature:
    programs: list[Program] = field(default_factory=list)  # the last one used comes first
    wait: int = _FIRST_WAIT
    python_calls: int = 0  # since the last attempt to trace
    program_calls: int = 0
    # Why the last attempt failed, and what would have to change for another to be worth it.
    refusal: tuple[str, Snapshot] | None = None


class Calls:
    """``why_python`` is about the last call, and is ``None`` if that ran as a program."""

    def __init__(self) -> None:
        self.why_python: str | None = _WARMING
        self._signatures: dict[Any, _Signature] = {}
        self._python_calls = 0  # in a row

    def forget(self) -> None:
        self._signatures = {}

    def fresh_program(self, module: nn.Module, arguments: Arguments) -> Program | None:
        """The one that `make` would try first."""
        state = self._signatures.get(_key_of(module, arguments, _thread.unread))
        if state is None or not (_thread.allows_programs and _can_run_programs()):
            return None
        return next((program for program in state.programs[:1] if program.snapshot.holds()), None)

    def make(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        depth, allowed = _thread.depth, _thread.allows_programs
        afterwards: list[Callable[[], None]] = []
        if depth == 0:
            _thread.prepares = _is_unobserved()
        elif _thread.prepares and module._modules:
            _prepare(args, kwargs, None)
        if depth > 0 and not (allowed and module._modules):
            self.why_python = "it was called by a module that runs as Python"
            return call(*args, **kwargs)
        try:
            _thread.depth, _thread.allows_programs = depth + 1, False
            if depth == 0 and _thread.prepares:
                _prepare(args, kwargs, afterwards)
            if not allowed:
                self.why_python = "programs are turned off"
                return call(*args, **kwargs)
            return self._choose(module, call, args, kwargs, depth == 0)
        finally:
            _thread.depth, _thread.allows_programs = depth, allowed
            for finish in afterwards:
                finish()

    def _choose(
        self, module: nn.Module, call: Any, args: Any, kwargs: Any, is_outermost: bool
    ) -> Any:
        if not _can_run_programs():
            self.why_python = "autocast, a tracer, a transform or a mode of torch is active"
            if torch.jit.is_tracing():
                return trace_fused(module, partial(call, *args, **kwargs))
            return call(*args, **kwargs)
        try:
            arguments = Arguments(args, kwargs)
        except Untraceable as error:
            self.why_python = str(error)
            return self._run_python(call, args, kwargs)
        unread = _thread.unread if is_outermost else frozenset()
        state = self._state_for(_key_of(module, arguments, unread))
        for program in state.programs:
            if not program.snapshot.holds():
                state.programs = [other for other in state.programs if other is not program]
                self.why_python = "something that its code reads has changed"
                continue
            try:
                return self._run(state, program, arguments)
            except Missed as miss:
                self.why_python = f"its program does not fit this call: {miss}"
        if _needs_gradients(module, arguments):
            self.why_python = "it needs gradients; call it under torch.no_grad()"
            return call(*args, **kwargs)
        if not self._is_due(state):
            return self._run_python(call, args, kwargs)
        self._drop_stale_programs()
        tracing = Tracing(module, arguments, unread)
        result = tracing.run(call)  # if the call is at fault, the next one can be traced
        self._end_attempt(state, tracing)
        return result

    def _run_python(self, call: Any, args: Any, kwargs: Any) -> Any:
        self._python_calls += 1
        _thread.allows_programs = self._python_calls > _CALLS_BEFORE_CHILDREN
        return call(*args, **kwargs)

    def _state_for(self, key: Any) -> _Signature:
        state = self._signatures.get(key)
        if state is None:
            kept = list(self._signatures.items())
            if len(kept) >= _MOST_SIGNATURES:
                kept.remove(min(kept, key=lambda entry: bool(entry[1].programs)))
            self._signatures = dict([*kept, (key, state := _Signature())])
        if not state.programs:
            self.why_python = state.refusal[0] if state.refusal else _WARMING
        return state

    def _run(self, state: _Signature, program: Program, arguments: Arguments) -> Any:
        result = program.run(arguments)
        self.why_python, self._python_calls = None, 0
        state.program_calls += 1
        if state.program_calls % _BREAK_EVEN_CALLS == 0:
            state.wait = max(state.wait // 2, _FIRST_WAIT)
        if state.programs[:1] != [program]:
            state.programs = [program, *(other for other in state.programs if other is not program)]
        return result

    def _is_due(self, state: _Signature) -> bool:
        state.python_calls += 1
        if state.python_calls <= state.wait:
            return False
        if len(state.programs) >= _MOST_PROGRAMS:
            if state.python_calls > max(state.program_calls, _BREAK_EVEN_CALLS):
                reason = "its code takes other steps for most inputs"
                state.refusal, state.programs = (reason, state.programs[0].snapshot), []
            return False
        if sys.getprofile() is not None:  # which would count a trace as the model's time
            return False
        return state.refusal is None or not state.refusal[1].holds()

    def _drop_stale_programs(self) -> None:
        """They would keep replaced weights alive until their own signature is called again."""
        for state in self._signatures.values():
            state.programs = [program for program in state.programs if program.snapshot.holds()]
            if state.refusal is not None and not state.refusal[1].holds():
                state.refusal = None

    def _end_attempt(self, state: _Signature, tracing: Tracing) -> None:
        state.python_calls, state.program_calls, state.refusal = 0, 0, None
        if tracing.program is None or not state.programs:
            state.wait = 2 * state.wait - 1
        if tracing.program is not None:
            state.programs = [tracing.program, *state.programs]
        elif reason := tracing.recorder.reason:
            state.refusal = reason, tracing.recorder.snapshot
            self.why_python, self._python_calls = reason, _CALLS_BEFORE_CHILDREN


def _prepare(args: Any, kwargs: Any, afterwards: list[Callable[[], None]] | None) -> None:
    for prepare in PREPARERS:
        prepare((*args, *kwargs.values()), afterwards)


def _can_run_programs() -> bool:
    return _is_unobserved() and torch.autograd.forward_ad._current_level < 0


def _key_of(module: nn.Module, arguments: Arguments, unread: frozenset[str]) -> Any:
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return type(module), unread, modes, arguments.signature


def _needs_gradients(module: nn.Module, arguments: Arguments) -> bool:
    tensors = chain(arguments.tensors, module.parameters())
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
