"""Reads the float layers that can be converted."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Source:
    """A layer's weight as an (out_features, in_features) view, and its bias."""

    weight: Tensor
    bias: Tensor | None


def _inherits(module: nn.Module, package: str, name: str) -> bool:
    """``isinstance`` without importing the package."""
    return any(
        base.__name__ == name and base.__module__.startswith(package)
        for base in type(module).__mro__
    )


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is Hugging Face's ``Conv1D``: a linear layer with a transposed weight."""
    return _inherits(module, "transformers.", "Conv1D")


def is_linear_like(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def read_source(layer: nn.Module) -> Source:
    if not is_linear_like(layer):
        raise TypeError(f"layer is a {type(layer).__name__}, expected nn.Linear or Conv1D")
    weight, bias = layer.weight, layer.bias
    assert isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))
    return Source(weight.detach().t() if is_conv1d(layer) else weight.detach(), bias)
