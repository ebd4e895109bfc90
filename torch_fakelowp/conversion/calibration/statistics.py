"""Gathers the second moments of layers' inputs, for one stage of a model at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...display.progress import progress
from ...native.library import ops
from ..finding import FoundLayer
from .batches import Batch
from .observing import first_input
from .stages import (
    Stage,
    chains_of,
    main_output,
    record_calls,
    stages_of,
    watching_calls,
    with_input,
)

# Each chain costs a run of the whole model. With very many, time would grow as the depth squared.
MOST_PASSES = 16


@dataclass(frozen=True, eq=False)
class Inputs:
    moments: Tensor  # x.T @ x
    rows: int


Statistics = dict[str, Inputs]


class _Gatherer:
    def __init__(self, observed: nn.Module, layers: list[FoundLayer]) -> None:
        self._observed, self._kinds = observed, {found.name: found.kind for found in layers}

    def over(
        self, stage: Stage, module: nn.Module, calls: Iterable[tuple[Batch, Batch]]
    ) -> Statistics:
        """Runs ``module`` on each call, which comes with the user's batch that led to it."""
        statistics: Statistics = {}
        # The last layer's input and its statistics before and after, which its siblings can share.
        latest: list[Any] = [None, None, None]

        def add(name: str, args: Any, kwargs: Any) -> None:
            x, before = first_input(args, kwargs), statistics.get(name)
            rows = self._rows(name, x, batch.kwargs.get("attention_mask"))
            if rows is None:
                return
            if latest[0] is None or latest[1] is not before or not torch.equal(latest[0], rows):
                moments = ops.float_matmul(rows.t(), rows, before and before.moments)
                latest[:] = (
                    rows,
                    before,
                    Inputs(moments, len(rows) + (before.rows if before else 0)),
                )
            statistics[name] = latest[2]

        with watching_calls(self._observed, list(stage.layers), add, first=False):
            for call, batch in calls:  # noqa: B007  (`add` reads it)
                call.run(module)
        for name, inputs in statistics.items():
            if not inputs.moments.isfinite().all():
                raise ValueError(f"calibration gives layer {name!r} inputs that are not finite")
        return {name: inputs for name, inputs in statistics.items() if inputs.moments.any()}

    def _rows(self, name: str, x: Tensor, real: Any) -> Tensor | None:
        if isinstance(real, Tensor) and real.shape == x.shape[:-1] and not real.is_floating_point():
            x = x[real.bool()]  # padding says nothing about the data
        rows = self._kinds[name].input_rows(self._observed.get_submodule(name), x)
        return None if rows is None else rows.to(torch.float32, copy=True)


def _merged(chains: list[list[Stage]]) -> list[list[Stage]]:
    """As few chains as can be afforded. Each is then one stage, which no module stands for."""
    edges = [len(chains) * index // MOST_PASSES for index in range(MOST_PASSES + 1)]
    return [
        [
            Stage(
                "", tuple(n for chain in chains[start:end] for stage in chain for n in stage.layers)
            )
        ]
        for start, end in pairwise(edges)
    ]


def _follow(
    observed: nn.Module, gatherer: _Gatherer, chain: list[Stage], batches: list[Batch]
) -> Iterator[tuple[Stage, Statistics]]:
    if len(chain) == 1:
        yield chain[0], gatherer.over(chain[0], observed, zip(batches, batches, strict=True))
        return
    recorded = [record_calls(observed, chain, batch) for batch in batches]
    calls = [each.pop(chain[0].name) for each in recorded]
    for stage, following in zip(chain, [*chain[1:], None], strict=True):
        pairs = zip(calls, batches, strict=True)
        yield stage, gatherer.over(stage, observed.get_submodule(stage.name), pairs)
        for index, each in enumerate(recorded if following else ()):
            result = calls[index].run(observed.get_submodule(stage.name))
            calls[index] = with_input(each.pop(following.name), main_output(result))  # type: ignore[union-attr]


def statistics_by_stage(
    observed: nn.Module, layers: list[FoundLayer], batches: list[Batch], description: str
) -> Iterator[tuple[list[FoundLayer], Statistics]]:
    """Each stage's layers, and the statistics of those that ran.

    ``observed`` is a private copy of the model. Whatever the caller changes in it between two
    stages shows in the statistics of the later ones.
    """
    for module in observed.modules():
        if getattr(vars(module).get("config"), "use_cache", None) is True:
            module.config.use_cache = False  # type: ignore[union-attr]
    by_name, gatherer = {found.name: found for found in layers}, _Gatherer(observed, layers)
    chains = chains_of(observed, stages_of(list(by_name)), batches)
    chains = chains if len(chains) <= MOST_PASSES else _merged(chains)
    steps = (step for chain in chains for step in _follow(observed, gatherer, chain, batches))
    for stage, statistics in progress(steps, description, "stage", sum(map(len, chains))):
        yield [by_name[name] for name in stage.layers], statistics
        statistics.clear()  # the caller still holds it while the next stage is gathered
