"""Spends precision on the layers that need it."""

import glob
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..conversion.calibration.batches import Batch, read_batches
from ..conversion.calibration.observing import observable_copy
from ..conversion.convert import convert
from ..conversion.finding import FoundLayer, Survey, join
from ..conversion.planning import Swap
from ..conversion.swapping import build_layer, carry_over, put
from ..display.progress import progress
from ..layers.attention_products import AttentionProducts
from ..schemes import Config
from .attention import emulated_attention, expose_products
from .distance import Distance


@dataclass(eq=False)
class _Candidate:
    """What moves up a ladder as one: layers that share a weight, or one attention's products."""

    ladder: list[Config | None]  # from its present config on
    names: list[str] = field(default_factory=list)  # for the overrides
    layers: list[FoundLayer] = field(default_factory=list)
    built: dict[str, nn.Module] = field(default_factory=dict)  # by place in the model

    def build(self) -> None:
        config, self.built = self.ladder[0], {}
        if config is None:
            return
        if not self.layers:
            self.built[join(self.names[0], "products")] = AttentionProducts(config)
        for found in self.layers:
            layer = build_layer(found.layer, Swap.of(found, config), {})
            carry_over(found.layer, layer)
            self.built |= dict.fromkeys(found.names, layer)

    def move_up(self) -> None:
        del self.ladder[0]
        try:
            self.build()
        except RuntimeError:  # the weight overflows float16
            self.move_up()


class _Search:
    """Swaps layers in and out of a working copy, and has `convert` confirm what that promises."""

    def __init__(
        self, model: nn.Module, config: Config, batches: list[Batch], max_error: float
    ) -> None:
        self._model, self._config = model, config
        self._batches, self._max_error = batches, max_error
        self._working = observable_copy(model)
        self._expected = [batch.run(self._working) for batch in batches]
        self._candidates: list[_Candidate] = []
        self._conversions: list[Iterable[str]] = []  # the `kinds` of each that has to hold

    def overrides(self) -> dict[str, Config | None]:
        configs = {name: each.ladder[0] for each in self._candidates for name in each.names}
        moved = {name for name, config in configs.items() if config != self._config}
        # A pattern also selects a module's children, so they follow it with their own configs.
        inside = tuple(f"{name}." for name in moved)
        names = (name for name in configs if name in moved or name.startswith(inside))
        return {glob.escape(name): configs[name] for name in sorted(names)}

    def _convert(self, kinds: Iterable[str]) -> nn.Module:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user's own call will give them
            return convert(
                self._model, self._config, overrides=self.overrides(), kinds=kinds
            ).eval()

    def _error_of(self, model: nn.Module) -> float:
        """On the worst batch."""
        distances = [Distance() for _ in self._batches]
        for distance, batch, expected in zip(distances, self._batches, self._expected, strict=True):
            distance.add_outputs(batch.run(model), expected)
        return max(distance.relative_error for distance in distances)

    def _error_with(self, candidates: Collection[_Candidate]) -> float:
        """With only these converted."""
        built = {name: module for each in candidates for name, module in each.built.items()}
        floats = {name: self._working.get_submodule(name) for name in built}
        model = self._working
        for name, module in built.items():
            model = put(model, [name], module)
        error = self._error_of(model)
        for name, module in floats.items():
            put(self._working, [name], module)
        return error

    def _new_candidates(self, kinds: Iterable[str]) -> list[_Candidate]:
        """Whatever `convert` takes under these kinds, and no earlier conversion took.

        The overrides have to suit the earlier one too. So they then only ever leave a module, since
        naming a head would convert it, and name a host for its layers, which that one cannot see.
        """
        converted, is_first = self._convert(kinds), not self._conversions
        packed = {found.name: found.kind_name for found in Survey(converted).layers if found.packed}
        every_kind = {"linear", *packed.values()}
        self._working = observable_copy(self._model, every_kind)
        expose_products(self._working, converted)
        self._batches[0].run(self._working)  # some models rescale their weights on the first call
        known = {found.name for each in self._candidates for found in each.layers}
        fallbacks = self._config.fallbacks() if is_first else []
        ladder = [*dict.fromkeys([self._config, *fallbacks]), None]
        by_weight: dict[object, _Candidate] = {}
        for found in Survey(self._working, every_kind).layers:
            if found.name in packed and found.name not in known and not found.config:
                hosts = [host for host in found.hosts if host.kind.name != "linear"]
                name, key = found.name, Swap.of(found, self._config).weight_key
                if hosts and not is_first:
                    name = key = hosts[-1].names[0]
                each = by_weight.setdefault(key, _Candidate(ladder))
                each.ladder = [c for c in each.ladder if c is None or found.kind_name in c.kinds]
                each.names.append(name)
                each.layers.append(found)
        products = emulated_attention(converted).keys() - emulated_attention(self._model).keys()
        attention = (_Candidate([self._config, None], [name]) for name in sorted(products))
        return [*by_weight.values(), *attention]

    def meet_budget(self, kinds: Iterable[str]) -> None:
        """Moves what these kinds add before it moves anything that was settled earlier."""
        added = dict.fromkeys(self._new_candidates(kinds))
        for each in added:
            each.build()
        self._candidates += added
        self._conversions.append(kinds)
        if not self._candidates:
            raise ValueError("choose_overrides found no layer to convert")
        alone: dict[_Candidate, float] = {}
        error = math.inf
        while live := [each for each in self._candidates if each.built]:
            # Errors add roughly in squares, so a run is worth making only near the budget.
            is_promising = math.hypot(*alone.values()) <= 2 * self._max_error or len(live) == 1
            if is_promising and (error := self._error_with(live)) <= self._max_error:
                error = max(self._error_of(self._convert(each)) for each in self._conversions)
                if error <= self._max_error:
                    return
            alone = alone or {
                each: self._error_with([each])
                for each in progress([each for each in live if each in added] or live, "Ranking")
            }
            worst = max(alone, key=alone.__getitem__)
            worst.move_up()
            if worst.built:
                alone[worst] = self._error_with([worst])
            else:
                del alone[worst]
        raise ValueError(
            f"max_error={self._max_error:g} cannot be met: even with a single layer converted, "
            f"the error is {error:.3g}"
        )


@torch.no_grad()
def choose_overrides(
    model: nn.Module,
    config: Config,
    batches: Iterable[Any],
    *,
    max_error: float,
    kinds: Iterable[str] | None = None,
) -> dict[str, Config | None]:
    """Overrides for `convert` that keep the output's relative error within ``max_error``.

    The layer that moves the output most by itself goes one step up a ladder, until a run shows that
    every batch is within the budget. The ladder is the config's `fallbacks`, such as int8 and then
    float16 weights for int4, and ends with leaving the layer. That takes a few runs of ``batches``
    for each layer. Raises ``ValueError`` if only a model with nothing converted would do.

    ``kinds`` is what `convert` will be given. Without it, the budget is spent on the linear layers,
    and the overrides also leave whatever else would break it under ``kinds="all"``.
    """
    if not max_error >= 0:
        raise ValueError(f"max_error is {max_error!r}, expected a relative error such as 0.01")
    search = _Search(model, config, read_batches("batches", batches), max_error)
    if kinds is None and Survey(model).layers:
        search.meet_budget(["linear"])
    kinds = "all" if kinds is None else kinds
    search.meet_budget(list(kinds) if isinstance(kinds, Iterator) else kinds)
    return search.overrides()
