"""``nn.Linear``, and the layers that compute the same."""

from torch import Tensor, nn

from ...layers.float_layers import (
    is_dynamically_quantized,
    is_linear_like,
    is_scripted_linear,
    read_linear,
)
from ...layers.linear import layer_type_for
from ...layers.packed import LayerParts, PackedModule
from ...schemes import Config
from .base import LayerKind
from .customized import added_state, changed_behaviour


def _is_stock(cls: type) -> bool:
    if cls.__module__.startswith("torch.ao."):
        return ".dynamic." in cls.__module__
    return cls is nn.Linear or (
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
    )


class LinearKind(LayerKind):
    def matches(self, module: nn.Module) -> bool:
        return is_linear_like(module)

    def obstacle(self, layer: nn.Module) -> str | None:
        if is_scripted_linear(layer):
            return "is scripted already; convert first"
        reason = changed_behaviour(layer, _is_stock)
        if reason or is_dynamically_quantized(layer):
            return reason
        return added_state(layer, {"weight", "bias"})

    def read(self, layer: nn.Module) -> LayerParts:
        return read_linear(layer)

    def build(
        self, layer: nn.Module, parts: LayerParts, config: Config, packed: Tensor | None
    ) -> PackedModule:
        return layer_type_for(config).from_parts(parts, config, packed)

    def input_rows(self, layer: nn.Module, x: Tensor) -> Tensor:
        return x.reshape(x.shape[:-1].numel(), x.shape[-1])
