"""Reads the layers that can be converted."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class PlainWeight:
    """A layer's weight as an (out_features, in_features) view. With a scale, it holds integers."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    relu: bool = False
    transposed: bool = False  # the layer stores its weight as (in_features, out_features)

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype if self.scale is None else torch.float32

    def float_weight(self) -> Tensor:
        if self.scale is None or self.zero_point is None:
            return self.weight
        return (self.weight.float() - self.zero_point[:, None]) * self.scale[:, None].float()


def _inherits(module: nn.Module, package: str, name: str) -> bool:
    """``isinstance`` without importing the package."""
    bases = type(module).__mro__
    return any(base.__name__ == name and base.__module__.startswith(package) for base in bases)


def is_transposed_linear(module: nn.Module) -> bool:
    """Whether this is Hugging Face's ``Conv1D``: a linear layer with a transposed weight."""
    return _inherits(module, "transformers.", "Conv1D")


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


def _read_quantized(layer: Any) -> PlainWeight:
    weight, bias = layer.weight().detach(), layer.bias()
    relu = _inherits(layer, "torch.ao.", "LinearReLU")
    if not weight.is_quantized:
        return PlainWeight(weight, bias, relu=relu)  # float16 weights
    if weight.qscheme() == torch.per_tensor_affine:
        scale, zero_point = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
    else:
        scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    return PlainWeight(weight.int_repr(), bias, scale, zero_point, relu)


def read_weight(layer: Any) -> PlainWeight:
    if not is_linear_like(layer):
        raise TypeError(
            f"layer is a {type(layer).__name__}, expected nn.Linear, Hugging Face's Conv1D "
            "or a dynamically quantized Linear"
        )
    if is_dynamically_quantized(layer):
        return _read_quantized(layer)
    weight = layer.weight.detach()
    if is_transposed_linear(layer):
        return PlainWeight(weight.t(), layer.bias, transposed=True)
    return PlainWeight(weight, layer.bias)


def linear_from(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    """An ``nn.Linear`` around these very parameters."""
    layer = nn.Linear(1, 1, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer
