"""Reads the linear layers that can be converted, and makes float ones."""

from typing import Any

import torch
from torch import Tensor, nn

from ..schemes import PlainWeight
from .epilogue import Epilogue
from .packed import LayerParts


def _inherits(module: nn.Module, package: str, name: str) -> bool:
    """``isinstance`` without importing the package."""
    bases = type(module).__mro__
    return any(base.__name__ == name and base.__module__.startswith(package) for base in bases)


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is Hugging Face's ``Conv1D``: a linear layer with a transposed weight."""
    return _inherits(module, "transformers.", "Conv1D")


def layout_of(layer: nn.Module) -> str:
    """Of its weight, as `WeightSpec` has it."""
    if isinstance(layer, nn.modules.conv._ConvNd):
        return "conv"
    if isinstance(layer, nn.EmbeddingBag):
        return "bag"
    return "transposed" if is_transposed_linear(layer) else "linear"


def is_dynamically_quantized(module: nn.Module) -> bool:
    return _inherits(module, "torch.ao.nn.quantized.dynamic.", "Linear")


def is_scripted_linear(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and module.original_name == "Linear"


def is_linear_like(module: nn.Module) -> bool:
    return (
        isinstance(module, nn.Linear)
        or is_transposed_linear(module)
        or is_dynamically_quantized(module)
        or is_scripted_linear(module)
    )


def _read_quantized(layer: Any) -> LayerParts:
    weight = layer.weight().detach()
    if not weight.is_quantized:
        plain = PlainWeight(weight)  # float16 weights
    elif weight.qscheme() == torch.per_tensor_affine:
        scale, zero_point = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
        plain = PlainWeight(weight.int_repr(), scale, zero_point)
    else:
        scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        plain = PlainWeight(weight.int_repr(), scale, zero_point)
    return LayerParts(plain, layer.bias(), Epilogue(_inherits(layer, "torch.ao.", "LinearReLU")))


def read_linear(layer: Any) -> LayerParts:
    if not is_linear_like(layer):
        raise TypeError(
            f"layer is a {type(layer).__name__}, expected nn.Linear, Hugging Face's Conv1D "
            "or a dynamically quantized Linear"
        )
    if is_dynamically_quantized(layer):
        return _read_quantized(layer)
    weight = layer.weight.detach()
    if is_transposed_linear(layer):
        return LayerParts(PlainWeight(weight.t()), layer.bias)
    return LayerParts(PlainWeight(weight), layer.bias)


def linear_from(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    """An ``nn.Linear`` around these very parameters."""
    layer = nn.Linear(1, 1, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer


class LinearReLU(nn.Linear):
    """The float form of a packed layer with ``relu=True``."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu()
