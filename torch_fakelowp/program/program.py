"""One traced call: how it is made from a real call, and how it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .arguments import Arguments
from .dependencies.recorder import Recorder
from .dependencies.snapshot import Snapshot
from .graph import Graph, Untraceable
from .lowering import lower
from .numbers import example_of
from .proxies import TensorProxy, number_in
from .results import Results, ResultsReader
from .rewrites import rewrite
from .tracer import Tracer


class Missed(Exception):
    """A guard or an operator has failed. The call has changed nothing, and has to run as Python."""


@dataclass(eq=False)
class Program:
    native: Any
    snapshot: Snapshot
    weights: list[Tensor]
    results: Results
    draws: bool
    others: list[Any]  # its signature has their ids

    def run(self, arguments: Arguments) -> Any:
        generator = torch.get_rng_state() if self.draws else None
        call = self.native.start(self.weights + arguments.tensors, arguments.numbers)
        has_ended = False
        while not has_ended:  # between two slices of time, Python handles Ctrl-C
            has_ended, failure, tensors, numbers = call.advance()
        if not failure:
            return self.results.build(arguments, tensors, numbers)
        if generator is not None:
            torch.set_rng_state(generator)
        raise Missed(failure)


def recorder_for(module: nn.Module, arguments: Arguments) -> Recorder:
    return Recorder(module, [*arguments.others, *{type(x) for x in arguments.containers}])


def _real(x: Any) -> Any:
    if type(x) in (tuple, torch.Size):
        return type(x)([_real(item) for item in x]) if any(_real(i) is not i for i in x) else x
    return x.real_tensor if type(x) is TensorProxy else example_of(number_in(x))


def _take_proxies_back(snapshot: Snapshot) -> None:
    """From attributes. ``self.length = len(x)`` looks like no effect until it stores a proxy."""
    for entries, _ in snapshot.dicts:
        for key, value in list(dict.items(entries)):
            if (real := _real(value)) is not value:
                entries[key] = real


def trace(
    call: Callable[..., Any], recorder: Recorder, arguments: Arguments, unread: frozenset[str]
) -> tuple[Any, Graph, Results]:
    """Makes the call, and returns its result too. If this raises, the arguments are untouched."""
    tracer = Tracer(recorder)
    copies = arguments.with_proxies(
        [*map(tracer.add_tensor, arguments.tensors)], [*map(tracer.add_number, arguments.numbers)]
    )
    reader = ResultsReader(arguments, copies, tracer.traced, recorder.reach.has_seen, unread)
    try:
        with recorder.watching(), tracer.recording():
            result = call(*copies[0], **copies[1])
    finally:
        if not recorder.snapshot.holds():
            _take_proxies_back(recorder.snapshot)
    if any(recorder.reach.has_seen(x) for x in arguments.containers if not isinstance(x, tuple)):
        raise Untraceable("its code reads an argument by another way too")
    for name, _ in arguments.carried:
        if recorder.reach.has_name(name):
            recorder.refuse(f"it reads {name}, whose objects a trace cannot see into")
    graph, results = tracer.graph, reader.read(result)
    tensors, numbers = reader.tensors, reader.numbers
    graph.outputs = [*map(tracer.traced, tensors), *numbers]
    graph.weights = [*map(tracer.weight_value, recorder.reach.tensors.values())]
    reals = [_real(x) for x in tensors], [x.example for x in numbers]
    return results.build(arguments, *reals), graph, results


def compile_program(
    graph: Graph, recorder: Recorder, results: Results, arguments: Arguments
) -> Program:
    rewrite(graph)
    weights = list(recorder.reach.tensors.values())
    return Program(lower(graph), recorder.snapshot, weights, results, graph.draws, arguments.others)
