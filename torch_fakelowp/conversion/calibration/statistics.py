"""Gathers the second moments of layers' inputs, for one stage of a model at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from ...display.progress import progress
from ...layers.experts import ExpertsLinear, rows_by_slot
from ...native.library import ops
from ..finding import FoundLayer
from .batches import Batch
from .observing import first_input
from .padding import without_padding
from .stages import (
    Stage,
    chains_of,
    main_output,
    record_calls,
    stages_of,
    stop_before_head,
    watching_calls,
    with_input,
)

# Each chain costs a run of the whole model. With very many, time would grow as the depth squared.
MOST_PASSES = 16


@dataclass(frozen=True, eq=False)
class Inputs:
    moments: Tensor  # x.T @ x
    rows: int

    def trusted_moments(self) -> Tensor:
        """With few rows for their width, most of what they show is chance. So the moments are drawn
        towards those of independent inputs of the median size."""
        ratio = len(self.moments) / self.rows
        trust, energies = 1 / (1 + ratio * ratio), self.moments.diagonal()
        moments = self.moments * trust
        moments.diagonal().add_(energies[energies > 0].median().nan_to_num() * (1 - trust))
        return moments


# By layer. Where experts are kept apart, a key is the layer's name, a dot and an expert's number.
Statistics = dict[str, Inputs]


class _Gatherer:
    """Adds up the statistics of one stage."""

    def __init__(
        self, observed: nn.Module, layers: Mapping[str, FoundLayer], by_expert: bool
    ) -> None:
        self._observed, self._layers, self._by_expert = observed, layers, by_expert
        self._is_encoder_decoder = getattr(
            getattr(observed, "config", None), "is_encoder_decoder", False
        )
        self._statistics: Statistics = {}
        self._latest: tuple[Tensor, Inputs | None, Inputs] | None = None

    def _extended(self, before: Inputs | None, rows: Tensor) -> Inputs:
        """Layers that read the same input, such as queries and keys, get the same object."""
        if self._latest and self._latest[1] is before and torch.equal(self._latest[0], rows):
            return self._latest[2]
        moments, count = (before.moments, before.rows) if before else (None, 0)
        after = Inputs(ops.float_matmul(rows.t(), rows, moments), count + len(rows))
        self._latest = rows, before, after
        return after

    def _add(self, batch: Batch, name: str, args: Any, kwargs: Any) -> None:
        def unpadded(x: Tensor) -> Tensor:
            return without_padding(name, x, batch.kwargs, self._is_encoder_decoder)

        layer, x = self._observed.get_submodule(name), first_input(args, kwargs)
        if self._by_expert and isinstance(layer, ExpertsLinear):
            slots, experts = (
                unpadded(rows_by_slot(x, args[1])),
                unpadded(args[1][..., None])[..., 0],
            )
            for expert in experts[experts != layer.num_experts].unique().tolist():
                self._add_rows(f"{name}.{expert}", slots[experts == expert])
        elif (rows := self._layers[name].kind.input_rows(layer, unpadded(x))) is not None:
            self._add_rows(name, rows)

    def _add_rows(self, key: str, rows: Tensor) -> None:
        floats = rows.to(torch.float32, copy=True)
        self._statistics[key] = self._extended(self._statistics.get(key), floats)

    def over(
        self, stage: Stage, module: nn.Module, calls: list[Batch], batches: list[Batch]
    ) -> Statistics:
        """Runs ``module`` on each call. ``batches`` are those of the user's that led to them."""
        for call, batch in zip(calls, batches, strict=True):
            with watching_calls(
                self._observed, list(stage.layers), partial(self._add, batch), first=False
            ):
                call.run(module)
        for name, inputs in self._statistics.items():
            if not inputs.moments.isfinite().all():
                raise ValueError(f"calibration gives layer {name!r} inputs that are not finite")
        return {name: inputs for name, inputs in self._statistics.items() if inputs.moments.any()}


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
    observed: nn.Module, gatherer: Callable[[], _Gatherer], chain: list[Stage], batches: list[Batch]
) -> Iterator[tuple[Stage, Statistics]]:
    if len(chain) == 1:
        yield chain[0], gatherer().over(chain[0], observed, batches, batches)
        return
    recorded = [record_calls(observed, chain, batch) for batch in batches]
    calls = [each.pop(chain[0].name) for each in recorded]
    for previous, stage in zip([None, *chain], chain, strict=False):
        if previous is not None:
            for index, each in enumerate(recorded):
                result = calls[index].run(observed.get_submodule(previous.name))
                calls[index] = with_input(each.pop(stage.name), main_output(result))
        module = observed.get_submodule(stage.name)
        yield stage, gatherer().over(stage, module, calls, batches)


def statistics_by_stage(
    observed: nn.Module,
    layers: list[FoundLayer],
    batches: list[Batch],
    description: str,
    by_expert: bool = False,
) -> Iterator[tuple[list[FoundLayer], Statistics]]:
    """Each stage's layers, and the statistics of those that ran.

    ``observed`` is a private copy of the model. Whatever the caller changes in it between two
    stages shows in the statistics of the later ones.
    """
    for module in observed.modules():  # a block that grows a cache cannot be run twice
        if getattr(vars(module).get("config"), "use_cache", None) is True:
            module.config.use_cache = False  # type: ignore[union-attr]
    by_name = {found.name: found for found in layers}
    stages = stages_of(list(by_name))
    stop_before_head(observed, stages)
    chains = chains_of(observed, stages, batches)
    chains = chains if len(chains) <= MOST_PASSES else _merged(chains)
    gatherer = partial(_Gatherer, observed, by_name, by_expert)
    steps = (step for chain in chains for step in _follow(observed, gatherer, chain, batches))
    for stage, statistics in progress(steps, description, "stage", sum(map(len, chains))):
        yield [by_name[name] for name in stage.layers], statistics
        statistics.clear()  # the caller still holds it while the next stage is gathered
