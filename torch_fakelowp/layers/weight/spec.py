"""How a float weight maps to a packed matrix, and back."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...native.library import ops
from ...schemes import Config, PlainWeight

# Rotation pads a pixel to this many channels, so with fewer it takes the whole patch instead.
_LEAST_ROTATED_CHANNELS = 32


def plain_weight(weight: Tensor, layout: str) -> PlainWeight:
    """A row for each output. `WeightSpec` lists the layouts."""
    weight = weight.detach()
    if layout != "conv":
        matrix = weight.t() if layout == "transposed" else weight.flatten(0, -2)
        return PlainWeight(matrix, by_row=layout == "bag")
    # Rotating by taps gives a whole image one scale. In sound, that would drown the quiet parts.
    is_by_taps = weight.dim() > 3 and weight.shape[1] >= _LEAST_ROTATED_CHANNELS
    taps = weight.shape[2:].numel() if is_by_taps else 1
    return PlainWeight(weight.movedim(1, -1).flatten(1), taps=taps)


def in_layout(matrix: Tensor, shape: list[int], layout: str) -> Tensor:
    """The inverse of `plain_weight`. TorchScript compiles it too."""
    if layout == "conv":
        return matrix.view(shape[:1] + shape[2:] + shape[1:2]).movedim(-1, 1).contiguous()
    if layout == "transposed":
        return matrix.view(shape[1], shape[0]).t().contiguous()
    return matrix.view(shape)


@dataclass(frozen=True)
class WeightSpec:
    """All that is known of a weight, but for its values.

    Attributes:
        layout: ``"linear"`` has the inputs last, ``"transposed"`` has them first, and ``"conv"``
            has a kernel after them. ``"bag"`` is as ``"linear"``, but its rows are only looked up.
        name: of its layer, in the model that was converted, for messages.
    """

    config: Config
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: str
    name: str = field(default="", compare=False)

    @property
    def outputs(self) -> int:
        if self.layout == "conv":
            return self.shape[0]
        return self.shape[1] if self.layout == "transposed" else math.prod(self.shape[:-1])

    @property
    def inputs(self) -> int:
        if self.layout == "conv":
            return math.prod(self.shape[1:])
        return self.shape[0 if self.layout == "transposed" else -1]

    @property
    def subject(self) -> str:
        owner = f"layer {self.name!r}" if self.name else f"a {self.inputs} to {self.outputs} layer"
        return f"the weight of {owner}"

    def pack(self, values: Tensor) -> Tensor:
        return pack_on_device(plain_weight(values, self.layout), self.config)

    def unpack(self, packed: Tensor) -> Tensor:
        if packed.is_meta:
            return torch.empty(self.shape, dtype=self.dtype, device="meta")
        if type(packed) is Tensor:
            matrix = ops.unpack(packed)
        else:  # A tracer cannot read the size from the header, and a lookup is told it.
            matrix = ops.embedding(torch.arange(self.outputs), packed, self.inputs)
        return in_layout(matrix, list(self.shape), self.layout).to(self.dtype)


def pack_on_device(weight: PlainWeight, config: Config) -> Tensor:
    """On the meta device, a placeholder that a checkpoint will replace."""
    if weight.values.is_meta:
        return torch.empty(len(weight.values) + 1, 0, dtype=torch.uint8, device="meta")
    return config.pack(weight)
