"""Gathers what layers' inputs look like on real data."""

import re
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any

from torch import Tensor, nn

from ..analysis.batches import Batch
from ..analysis.observing import first_input
from ..conversion.finding import FoundLayer, Survey

# Each pass runs the whole model. With one for each stage, time would grow as the depth squared.
MOST_PASSES = 16


def _stage_of(found: FoundLayer) -> str:
    """The numbered module, such as "encoder.layer.3", that holds a layer; or its own name."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.|$)", found.name)
    return numbered[0] if numbered else found.name


def passes_over(layers: list[FoundLayer]) -> list[list[FoundLayer]]:
    """The layers that are calibrated together: one stage at a time, or several of a deep model."""
    stages = [list(stage) for _, stage in groupby(layers, _stage_of)]
    passes = min(len(stages), MOST_PASSES)
    edges = [len(stages) * index // passes for index in range(passes + 1)]
    return [list(chain.from_iterable(stages[start:end])) for start, end in pairwise(edges)]


def input_statistics(
    observed: nn.Module, names: list[str], batches: list[Batch]
) -> dict[str, Tensor]:
    """x.T @ x for each of the named layers that runs."""
    grams: dict[str, Tensor] = {}

    def add(found: FoundLayer, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        x, real = first_input(args, kwargs), batch.kwargs.get("attention_mask")
        if isinstance(real, Tensor) and real.shape == x.shape[:-1] and not real.is_floating_point():
            x = x[real.bool()]  # padding says nothing about the data
        if (rows := found.kind.input_rows(found.layer, x)) is None:
            return
        x = rows.float()
        grams.setdefault(found.name, x.new_zeros(x.shape[1], x.shape[1])).addmm_(x.t(), x)

    layers = {found.name: found for found in Survey(observed).layers}
    hooks = [
        layers[name].layer.register_forward_pre_hook(partial(add, layers[name]), with_kwargs=True)
        for name in names
    ]
    for batch in batches:
        batch.run(observed)
    for hook in hooks:
        hook.remove()
    for name, gram in grams.items():
        if not gram.isfinite().all():
            raise ValueError(f"calibration gives layer {name!r} inputs that are not finite")
    return {name: gram for name, gram in grams.items() if gram.any()}
