"""``nn.Conv1d``, ``nn.Conv2d``, ``nn.Conv3d`` and their subclasses."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from ...layers.conv import CONV_TYPES, PackedConv
from ...layers.packed import LayerParts, PackedModule
from ...layers.subclasses import packed_subclass
from ...layers.weight.spec import plain_weight
from ...schemes import Config
from ..references import plain_attributes
from .base import LayerKind
from .customized import (
    added_members,
    added_state,
    changed_behaviour,
    clashing_members,
    copy_constants,
)

CONV = "conv"
CONVOLUTIONS = tuple(cls.float_type for cls in CONV_TYPES)
_CLASHING = clashing_members(nn.Conv2d, CONV_TYPES) | {"_conv_forward"}  # which ours never calls


def members_beyond_convolution(layer: nn.Module) -> list[str]:
    return added_members(layer, lambda cls: cls in CONVOLUTIONS)


def _packed_type(layer: nn.Module) -> type[PackedConv]:
    return next(cls for cls in CONV_TYPES if isinstance(layer, cls.float_type))


class ConvKind(LayerKind):
    name = CONV

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, CONVOLUTIONS)

    def obstacle(self, layer: nn.Module) -> str | None:
        members = members_beyond_convolution(layer)
        if not isinstance(layer, LazyModuleMixin):
            members = sorted(_CLASHING.intersection([*members, *plain_attributes(layer)]))
        expected = {"weight", "bias", *layer._non_persistent_buffers_set}
        return changed_behaviour(layer, members) or added_state(layer, expected)

    def stored_weight(self, layer: Any) -> Tensor:
        return layer.weight.detach()

    def sides(self, layer: Any) -> tuple[int, int]:
        shape = layer.weight.shape
        return shape[0], shape[1:].numel()

    def read(self, layer: Any) -> LayerParts:
        return LayerParts(plain_weight(layer.weight, "conv"), layer.bias)

    def build(
        self, layer: Any, parts: LayerParts, config: Config, packed: Tensor | None, name: str
    ) -> PackedModule:
        layer_type: type[PackedModule] = _packed_type(layer)
        if members_beyond_convolution(layer):
            layer_type = packed_subclass(type(layer), layer_type)
        kernel_size = tuple(layer.weight.shape[2:])
        built = layer_type.from_parts(parts, config, packed, _name=name, kernel_size=kernel_size)
        for setting in ("stride", "padding", "dilation"):
            setattr(built, setting, getattr(layer, setting))
        built._was_frozen = not layer.weight.requires_grad
        built._float_type = None if type(layer) in CONVOLUTIONS else type(layer)
        copy_constants(layer, built)
        return built

    def restore(self, layer: PackedModule, weight: nn.Parameter) -> nn.Module:
        float_type = layer._float_type or _packed_type(layer).float_type
        restored = float_type.__new__(float_type)
        nn.Module.__init__(restored)
        restored.weight = weight
        restored.register_parameter("bias", layer.bias)
        copy_constants(layer, restored)
        return restored

    def input_rows(self, layer: Any, x: Tensor) -> Tensor | None:
        """The pixels, which hold the same values as the patches."""
        axis = -1 - len(layer.kernel_size)
        if x.dim() < -axis or x.shape[axis] != layer.in_channels:
            return None  # its own forward reshapes the input first
        return x.movedim(axis, -1).flatten(0, -2)
