"""Spends precision on the layers that need it."""

import glob
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..conversion.calibration.batches import Batch, read_batches
from ..conversion.calibration.observing import observable_copy
from ..conversion.convert import convert
from ..conversion.finding import FoundLayer, Survey
from ..conversion.planning import Swap
from ..conversion.selection import Selection
from ..conversion.swapping import build_layer, carry_over, put
from ..display.progress import progress
from ..layers.linear import layer_type_for
from ..schemes import Config
from .distance import Distance


class _Search:
    """Swaps layers in and out of one working copy of the model."""

    def __init__(self, model: nn.Module, config: Config, batches: list[Batch]) -> None:
        self._model, self._batches = observable_copy(model), batches
        self._expected = [batch.run(self._model) for batch in batches]
        self._ladder = [*dict.fromkeys([config, *config.fallbacks()]), None]
        survey = Survey(self._model)
        selection = Selection(survey, config)
        self.candidates = {
            found.name: found
            for found in survey.layers
            if not found.packed and selection.choose(found).config and not found.obstacle()
        }
        self.rungs = dict.fromkeys(self.candidates, 0)
        self.layers = {name: self._build(found, config) for name, found in self.candidates.items()}

    @staticmethod
    def _build(found: FoundLayer, config: Config) -> nn.Module:
        layer = build_layer(found.layer, Swap.of(found, config), {})
        carry_over(found.layer, layer)
        return layer

    def error_of(self, model: nn.Module) -> float:
        """On the worst batch."""
        distances = [Distance() for _ in self._batches]
        for distance, batch, expected in zip(distances, self._batches, self._expected, strict=True):
            distance.add_outputs(batch.run(model), expected)
        return max(distance.relative_error for distance in distances)

    def error_with(self, names: Iterable[str]) -> float:
        """With only these layers converted."""
        model, chosen = self._model, [self.candidates[name] for name in names]
        for found in chosen:
            model = put(model, found.names, self.layers[found.name])
        error = self.error_of(model)
        for found in chosen:
            put(self._model, found.names, found.layer)
        return error

    def move_up(self, name: str) -> None:
        self.rungs[name] += 1
        config = self._ladder[self.rungs[name]]
        if config is None:
            del self.layers[name]
            return
        try:
            self.layers[name] = self._build(self.candidates[name], config)
        except RuntimeError:  # the weight overflows float16
            self.move_up(name)

    def overrides(self) -> dict[str, Config | None]:
        return {glob.escape(name): self._ladder[rung] for name, rung in self.rungs.items() if rung}


@torch.no_grad()
def choose_overrides(
    model: nn.Module, config: Config, batches: Iterable[Any], *, max_error: float
) -> dict[str, Config | None]:
    """Overrides for `convert` that keep the output's relative error within ``max_error``.

    The layer that moves the output most by itself goes one step up a ladder, until a run shows that
    every batch is within the budget. The ladder is the config's `fallbacks`, such as int8 and then
    float16 weights for int4, and ends with leaving the layer. That takes a few runs of ``batches``
    for each layer. Raises ``ValueError`` if only a model with nothing converted would do.
    """
    if not max_error >= 0:
        raise ValueError(f"max_error is {max_error!r}, expected a relative error such as 0.01")
    layer_type_for(config)
    search = _Search(model, config, read_batches("batches", batches))
    if not search.layers:
        raise ValueError("choose_overrides found no layer to convert")
    alone: dict[str, float] = {}
    while search.layers:
        # Errors add roughly in squares, so a run is worth making only near the budget.
        is_promising = math.hypot(*alone.values()) <= 2 * max_error or len(alone) == 1
        if is_promising and (error := search.error_with(search.layers)) <= max_error:
            converted = convert(model, config, overrides=search.overrides())
            if (error := search.error_of(observable_copy(converted))) <= max_error:
                return search.overrides()
        alone = alone or {
            name: search.error_with([name]) for name in progress(search.candidates, "Ranking")
        }
        worst = max(alone, key=alone.__getitem__)
        search.move_up(worst)
        if worst in search.layers:
            alone[worst] = search.error_with([worst])
        else:
            del alone[worst]
    raise ValueError(
        f"max_error={max_error:g} cannot be met: even with a single layer converted, "
        f"the error is {error:.3g}"
    )
