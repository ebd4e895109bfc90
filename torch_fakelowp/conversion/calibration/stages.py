"""Finds the numbered parts of a model, and those among them that can be run one after another.

A transformer's blocks form a *chain*: each takes the output of the one before it. Once the model
has shown what else each block is called with, the blocks can be run without it. So calibration can
change one block, carry the data through it, and go on to the next, in time linear in the depth.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..finding import Survey
from ..selection import vocabulary_ends
from .batches import Batch, StopRun
from .observing import first_input

# Any other argument, such as a cache, may be changed by a call, which then cannot be repeated.
_PLAIN = (Tensor, int, float, str, type(None))


@dataclass(frozen=True)
class Stage:
    """A numbered module such as "encoder.layer.3", or a layer that lies in none."""

    name: str
    layers: tuple[str, ...]


def stages_of(layers: list[str]) -> list[Stage]:
    def stage_name(layer: str) -> str:
        numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", layer)
        return numbered[0] if numbered else layer

    return [Stage(name, tuple(inside)) for name, inside in groupby(layers, stage_name)]


def main_output(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and result else result


@contextmanager
def watching_calls(
    model: nn.Module, names: list[str], hook: Callable[..., None], first: bool
) -> Iterator[None]:
    """Calls ``hook(name, args, kwargs)`` ahead of the modules' own hooks, or else after them."""

    def on_call(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        hook(name, args, kwargs)

    with ExitStack() as hooks:
        for name in names:
            register = model.get_submodule(name).register_forward_pre_hook
            hooks.enter_context(register(partial(on_call, name), prepend=first, with_kwargs=True))
        yield


def stop_before_head(model: nn.Module, stages: list[Stage]) -> None:
    """Ends each run at a language model's head, provided that every stage has run by then.

    Nothing would read the scores, which take a number for each token and each vocabulary entry.
    """
    finished: set[Stage] = set()

    def stop(*_: Any) -> None:
        if finished.issuperset(stages):
            finished.clear()
            raise StopRun

    for stage in stages:
        model.get_submodule(stage.name).register_forward_hook(lambda *_, s=stage: finished.add(s))
    for head in vocabulary_ends(Survey(model), "get_output_embeddings"):
        head.register_forward_pre_hook(stop)
    model.register_forward_pre_hook(lambda *_: finished.clear())
    model.register_forward_hook(lambda *_: finished.clear())


def _links(model: nn.Module, names: list[str], batch: Batch) -> set[tuple[str, str]]:
    """The pairs of stages of which the second takes the first's output, on this batch."""
    links: set[tuple[str, str]] = set()
    calls: Counter[str] = Counter()
    repeatable: set[str] = set()
    latest: dict[str, Tensor] = {}
    results = WeakIdKeyDictionary()

    def before(name: str, args: Any, kwargs: Any) -> None:
        calls[name] += 1
        x, leaves = first_input(args, kwargs), tree_leaves((args, kwargs))
        # Only the first input is carried from stage to stage, so another would go stale.
        has_second = any(isinstance(v, Tensor) and v in results for v in leaves[1:])
        if (
            isinstance(x, Tensor)
            and not (x.is_nested or has_second)
            and all(isinstance(v, _PLAIN) for v in leaves)
        ):
            repeatable.add(name)
            links.update((last, name) for last, y in latest.items() if torch.equal(x, y))

    def after(name: str, _module: nn.Module, _args: Any, result: Any) -> None:
        latest.clear()
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            results[tensor] = None
        if (
            isinstance(y := main_output(result), Tensor)
            and not y.is_nested
            and y.layout == torch.strided
        ):
            latest[name] = y.clone()  # the model may change it in place

    with watching_calls(model, names, before, first=True), ExitStack() as hooks:
        for name in names:
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(after, name))
            )
        batch.run(model)
    return {link for link in links if all(calls[n] == 1 and n in repeatable for n in link)}


def chains_of(model: nn.Module, stages: list[Stage], batches: list[Batch]) -> list[list[Stage]]:
    """A stage that follows no other starts a chain of its own."""
    names = [stage.name for stage in stages]
    links = set(pairwise(names))
    for batch in batches:
        links = links and links & _links(model, names, batch)
    chains: list[list[Stage]] = []
    for stage in stages:
        if chains and (chains[-1][-1].name, stage.name) in links:
            chains[-1].append(stage)
        else:
            chains.append([stage])
    return chains


def with_input(call: Batch, x: Tensor | None) -> Batch:
    if call.args:
        return Batch((x, *call.args[1:]), call.kwargs)
    return Batch((), {**call.kwargs, next(iter(call.kwargs)): x})


def record_calls(model: nn.Module, chain: list[Stage], batch: Batch) -> dict[str, Batch]:
    """What each stage is called with. Only the first keeps its input."""
    calls: dict[str, Batch] = {}

    def record(name: str, args: Any, kwargs: Any) -> None:
        call = Batch(args, dict(kwargs))
        calls[name] = with_input(call, None if calls else first_input(args, kwargs).clone())

    with watching_calls(model, [stage.name for stage in chain], record, first=True):
        batch.run(model)
    return calls
