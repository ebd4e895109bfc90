"""Makes a program from one call, which it runs twice.

The first run is the caller's own, and is only watched. If it has no effects, the second takes the
same steps on proxies. Nobody gets its result, so it can stop anywhere, and it has to agree with the
first.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import Arguments
from .containers import base_of, contents_of
from .dependencies.recorder import Recorder
from .graph import Untraceable
from .lowering import lower
from .numbers import example_of
from .program import Program
from .proxies import TensorProxy, number_in
from .results import ResultsReader
from .rewrites import rewrite
from .tracer import Tracer

_LIBRARIES = str(Path(__file__).parents[1]), str(Path(torch.__file__).parent)


def _real(x: Any) -> Any:
    if type(x) in (tuple, torch.Size):
        return type(x)([_real(item) for item in x]) if any(_real(i) is not i for i in x) else x
    return x.real_tensor if type(x) is TensorProxy else example_of(number_in(x))


def _agree(a: Any, b: Any, seen: set[tuple[int, int]]) -> bool:
    """``b`` is from the traced run. Code can tell that from a real one, as with ``type(x)``."""
    if a is b or (id(a), id(b)) in seen:
        return True
    seen.add((id(a), id(b)))
    cls: Any = type(a)
    if base_of(cls) is not None and cls is type(b):
        parts = zip(contents_of(a), contents_of(b), strict=True)
        return all(len(x) == len(y) and all(map(_agree, x, y, [seen] * len(x))) for x, y in parts)
    b = _real(b)
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return cls is type(b) and repr(a) == repr(b)
    forms = {(x.dtype, x.shape, x.requires_grad) for x in (a, b)}
    return len(forms) == 1 and (a is b or bool(((a == b) | ((a != a) & (b != b))).all()))


def _reason_for(error: BaseException) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f"a trace cannot follow {lines[-1] if lines else str(error).splitlines()[:1]!r}"


@contextmanager
def _drawing_again(before: Tensor) -> Iterator[None]:
    after = torch.get_rng_state()
    if torch.equal(before, after):
        yield
        return
    try:
        torch.set_rng_state(before)
        yield
    finally:
        torch.set_rng_state(after)


class Tracing:
    """Afterwards it has a ``program``, or else its ``recorder`` has the reason."""

    def __init__(self, module: nn.Module, arguments: Arguments, unread: frozenset[str]) -> None:
        self.program: Program | None = None
        classes = {type(x) for x in arguments.containers}
        self.recorder = Recorder(module, [*arguments.others, *classes])
        self._arguments, self._unread, self._tracer = arguments, unread, Tracer(self.recorder)

    def run(self, call: Callable[..., Any]) -> Any:
        arguments, recorder, tracer = self._arguments, self.recorder, self._tracer
        # The first run may change the containers and the generator.
        copies = arguments.with_proxies(
            [*map(tracer.add_tensor, arguments.tensors)],
            [*map(tracer.add_number, arguments.numbers)],
        )
        generator = torch.get_rng_state()
        with recorder.watching():
            result = call(*arguments.containers[0], **arguments.containers[1])
        try:
            if recorder.reason is None:
                with _drawing_again(generator):
                    self.program = self._trace(call, copies, result)
        except (Untraceable, Exception) as error:
            recorder.reason = _reason_for(error)
        return result

    def _trace(self, call: Callable[..., Any], copies: list[Any], expected: Any) -> Program:
        arguments, recorder, tracer = self._arguments, self.recorder, self._tracer
        reach, graph = recorder.reach, tracer.graph
        reader = ResultsReader(arguments, copies, tracer.traced, reach.has_seen, self._unread)
        try:
            with recorder.watching(), tracer.recording():
                result = call(*copies[0], **copies[1])
        finally:  # `self.length = len(x)` looks like no effect until it stores a proxy
            if not recorder.snapshot.holds():
                recorder.snapshot.replace_values(_real)
        if any(reach.has_seen(x) for x in arguments.containers if not isinstance(x, tuple)):
            recorder.refuse("its code reads an argument by another way too")
        for name in (name for name, _ in arguments.carried if reach.has_name(name)):
            recorder.refuse(f"it reads {name}, whose objects a trace cannot see into")
        if recorder.reason is not None:
            raise Untraceable(recorder.reason)
        results = reader.read(result)
        if not _agree([expected, arguments.containers], [result, copies], set()):
            raise Untraceable("it gives another result when it is traced")
        # `torch.tensor([weight])` reads the weight without calling an operator.
        for weight in reach.tensors.values() if tracer.has_made_constants else ():
            if weight.numel() == 1:
                recorder.snapshot.add_getter(lambda x=weight: repr(x.tolist()))  # type: ignore[misc]
        if reach.has_name("requires_grad") or reach.has_name("requires_grad_"):
            flags = partial(map, attrgetter("requires_grad"), reach.tensors.values())
            recorder.snapshot.add_getter(lambda: tuple(flags()))
        graph.outputs = [*map(tracer.traced, reader.tensors), *reader.numbers]
        graph.weights = [*map(tracer.weight_value, reach.tensors.values())]
        rewrite(graph)
        return Program(
            lower(graph), recorder.snapshot, reach.tensors, results, graph.draws, arguments
        )
