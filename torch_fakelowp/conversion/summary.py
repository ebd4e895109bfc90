"""Lists what became of each linear-like layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ..display.tables import format_bytes, format_table
from ..layers.float_layers import read_weight
from ..layers.packed_linear import PackedLinear
from ..schemes.configs import Config
from .finding import FoundLayer, find_layers
from .swapping import REASON, memory_key


@dataclass(frozen=True)
class LayerSummary:
    """``reason`` says why a layer is not converted. ``nbytes`` is the size of its weight."""

    name: str
    converted: bool
    reason: str | None
    nbytes: int
    in_features: int
    out_features: int
    config: Config | None


@dataclass(frozen=True, repr=False)
class Summary:
    """The result of `summary`. ``nbytes`` counts a shared weight once."""

    layers: list[LayerSummary]
    nbytes: int

    def __repr__(self) -> str:
        rows = [["layer", "in", "out", "weight", "runs as"]]
        for layer in self.layers:
            sizes = [str(layer.in_features), str(layer.out_features), format_bytes(layer.nbytes)]
            status = layer.config.label() if layer.config else f"unchanged: {layer.reason}"
            rows.append([layer.name or "(model)", *sizes, status])
        converted = sum(layer.converted for layer in self.layers)
        total = f"{converted} of {len(self.layers)} layers converted"
        return f"{format_table(rows, '<>>><')}\n{total}; {format_bytes(self.nbytes)} of weights"


def _summarize(site: FoundLayer) -> tuple[LayerSummary, Tensor]:
    layer = site.layer
    if isinstance(layer, PackedLinear):
        sizes = (layer.packed.nbytes, layer.in_features, layer.out_features)
        return LayerSummary(site.name, True, None, *sizes, layer.config), layer.packed
    reason = vars(site.attention or layer).get(REASON) or site.obstacle() or "not converted"
    is_lazy = isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params()
    weight = torch.empty(0, 0) if is_lazy else read_weight(layer).weight
    return LayerSummary(
        site.name, False, reason, weight.nbytes, weight.shape[1], weight.shape[0], None
    ), weight


def summary(model: nn.Module) -> Summary:
    """Every linear-like layer of ``model``: its size, and its config or why it was left."""
    entries = [_summarize(site) for site in find_layers(model)]
    distinct = {memory_key(weight): layer.nbytes for layer, weight in entries}
    return Summary([layer for layer, _ in entries], sum(distinct.values()))
