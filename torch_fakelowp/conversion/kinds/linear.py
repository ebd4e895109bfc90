"""``nn.Linear``, its subclasses, and the layers that compute the same."""

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...layers.float_layers import (
    LinearReLU,
    is_dynamically_quantized,
    is_linear_like,
    is_scripted_linear,
    is_transposed_linear,
    read_linear,
)
from ...layers.linear import LAYER_TYPES, layer_type_for
from ...layers.packed import LayerParts, PackedModule
from ...layers.subclasses import packed_subclass
from ...schemes import Config
from ..references import plain_attributes
from .base import LayerKind
from .customized import added_members, added_state, changed_behaviour, clashing_members

_CLASHING = clashing_members(nn.Linear, LAYER_TYPES) | frozenset(
    "activations accumulate spill chunk bias_first gpu promote".split()
)


def _is_stock(cls: type) -> bool:
    if cls.__module__.startswith("torch.ao."):
        return ".dynamic." in cls.__module__
    return cls is nn.Linear or (
        cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
    )


def _stock_float_type(layer: PackedModule) -> type[nn.Module]:
    if not is_transposed_linear(layer):
        return nn.Linear
    from ...layers.conv1d import Conv1D

    return Conv1D


class LinearKind(LayerKind):
    name = "linear"

    def matches(self, module: nn.Module) -> bool:
        return is_linear_like(module)

    def obstacle(self, layer: nn.Module) -> str | None:
        if is_scripted_linear(layer):
            return "is scripted already; convert first"
        members = added_members(layer, _is_stock)
        if members and isinstance(layer, nn.Linear) and not isinstance(layer, LazyModuleMixin):
            members = sorted(_CLASHING.intersection([*members, *plain_attributes(layer)]))
        reason = changed_behaviour(layer, members)
        if reason or is_dynamically_quantized(layer):
            return reason
        return added_state(layer, {"weight", "bias"})

    def read(self, layer: nn.Module) -> LayerParts:
        return read_linear(layer)

    def build(
        self, layer: nn.Module, parts: LayerParts, config: Config, packed: Tensor | None, name: str
    ) -> PackedModule:
        layer_type: type[PackedModule] = layer_type_for(config)
        if is_transposed_linear(layer):
            from ...layers.conv1d import PackedConv1D

            layer_type = PackedConv1D
        elif added_members(layer, _is_stock):
            layer_type = packed_subclass(type(layer), layer_type)
        built = layer_type.from_parts(parts, config, packed, _name=name)
        built._was_frozen = isinstance(layer.weight, Tensor) and not layer.weight.requires_grad
        if not _is_stock(type(layer)) and not is_dynamically_quantized(layer):
            built._float_type = type(layer)
        return built

    def restore(self, layer: PackedModule, weight: nn.Parameter) -> nn.Module:
        float_type = LinearReLU if layer.relu else layer._float_type or _stock_float_type(layer)
        if layer.relu and is_transposed_linear(layer):
            weight = nn.Parameter(weight.detach().t().contiguous(), weight.requires_grad)
        restored = float_type.__new__(float_type)
        nn.Module.__init__(restored)
        if issubclass(float_type, nn.Linear):
            vars(restored).update(in_features=layer.in_features, out_features=layer.out_features)
        else:
            vars(restored).update(nx=layer.in_features, nf=layer.out_features)
        restored.weight = weight
        restored.register_parameter("bias", layer.bias)
        return restored

    def input_rows(self, layer: nn.Module, x: Tensor) -> Tensor | None:
        if isinstance(layer, nn.Linear) and x.shape[-1:] != (layer.in_features,):
            return None  # its own forward reshapes the input first
        return x.reshape(x.shape[:-1].numel(), x.shape[-1])
