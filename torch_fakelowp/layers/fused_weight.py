"""The fused parameters of torch's attention, for code that reads them from ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .packed import PackedModule
from .weight import PackedWeight
from .weight_products import Multiply
from .weight_sources import WeightSource


def _plain(tensor: Tensor, read: bool) -> Tensor:
    if not isinstance(tensor, PackedWeight):
        return tensor
    return tensor.source.read() if read else tensor.unpacked()


class FusedSource(WeightSource):
    """torch's ``in_proj_weight`` or ``in_proj_bias``: the three projections' own, stacked."""

    def __init__(self, layers: list[Any], name: str) -> None:
        first = getattr(layers[0], name)
        super().__init__((3 * first.shape[0], *first.shape[1:]), first.dtype, first.device)
        self._layers, self._name = layers, name

    def _thirds(self) -> list[Tensor]:
        return [getattr(layer, self._name) for layer in self._layers]

    def values(self) -> Tensor:
        return torch.cat([_plain(third, read=False) for third in self._thirds()]).detach()

    def read(self) -> Tensor:
        return torch.cat([_plain(third, read=True) for third in self._thirds()]).detach()

    @torch.no_grad()
    def write(self, values: Tensor) -> None:
        for third, old, new in zip(
            self._thirds(), self.values().chunk(3), values.chunk(3), strict=True
        ):
            if not torch.equal(old, new):  # packing again would round again
                third.copy_(new)

    def multiplier(self) -> Multiply | None:
        return self._multiply if self._name == "weight" else None

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        biases = [None] * 3 if bias is None else bias.clone().chunk(3)
        pairs = zip(self._layers, biases, strict=True)
        parts = [
            layer.multiply(x, b)
            if isinstance(layer, PackedModule)
            else F.linear(x, layer.weight, b)
            for layer, b in pairs
        ]
        return torch.cat(parts, -1)
