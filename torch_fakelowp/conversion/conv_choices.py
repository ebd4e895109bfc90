"""Our choice for a convolution: rotated int8, packed float, or torch's own."""

from typing import Any

from ..schemes import FloatConfig, Int8Config
from .finding import FoundLayer
from .kinds.conv import members_beyond_convolution
from .selection import Choice

_PANEL = 16  # outputs that a kernel computes side by side
_LEAST_INT8_SIDE = 32
# With a kernel of size 1, a pixel that has been rotated and quantized is used only once.
_LEAST_POINTWISE_INT8_SIDE = 48
_LEAST_INPUTS = 16

_OWN_CODE = "a convolution with code of its own, which may read its weight"
_DEPTHWISE = "depthwise, so int8 would gain nothing"
_DEPTHWISE_1D = "depthwise in one dimension, where torch's is as fast"
_NARROW = f"under {_PANEL} inputs in a group, where torch's is as fast"
_RAGGED = f"a group's outputs are no multiple of {_PANEL}, where torch's is as fast"
_FEW_CHANNELS = f"under {_LEAST_INT8_SIDE} channels in a group, so int8 would gain nothing"
_FEW_POINTWISE_CHANNELS = (
    f"under {_LEAST_POINTWISE_INT8_SIDE} channels and a kernel of size 1, "
    "so int8 would gain nothing"
)


def choose_for_convolution(found: FoundLayer) -> Choice:
    layer: Any = found.layer
    if reason := found.obstacle() or (members_beyond_convolution(layer) and _OWN_CODE):
        return Choice(None, reason)
    channels, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    if channels == outputs == 1 and layer.groups >= _PANEL:
        # State-space models also read such a weight themselves, for every token.
        return (
            Choice(None, _DEPTHWISE_1D)
            if len(layer.kernel_size) == 1
            else Choice(FloatConfig(), _DEPTHWISE)
        )
    if layer.groups > 1 and outputs % _PANEL != 0:
        return Choice(None, _RAGGED)
    if (layer.groups > 1 and channels < _PANEL) or (
        len(layer.kernel_size) == 1 and found.sides()[1] < _LEAST_INPUTS
    ):
        return Choice(None, _NARROW)
    if min(channels, outputs) < _LEAST_INT8_SIDE:
        return Choice(FloatConfig(), _FEW_CHANNELS)
    if min(channels, outputs) < _LEAST_POINTWISE_INT8_SIDE and set(layer.kernel_size) == {1}:
        return Choice(FloatConfig(), _FEW_POINTWISE_CHANNELS)
    return Choice(Int8Config())
