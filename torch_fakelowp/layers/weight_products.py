"""Recognizes a product with a layer's whole weight, which the layer's operator can compute."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
Multiply = Callable[[Tensor, Tensor | None], Tensor]
Convolve = Callable[..., Tensor]  # takes the arguments of F.conv2d, less the weight

_CONV = (F.conv1d, F.conv2d, F.conv3d)
_LINEAR = (F.linear, aten.linear.default)
_MATMUL = (
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.mm,
    Tensor.mm,
    torch.mv,
    Tensor.mv,
    aten.mm.default,
)
_ADDMM = (torch.addmm, Tensor.addmm, aten.addmm.default)


def _multiplier(value: Any, transposed: bool) -> Multiply | None:
    """x, bias -> x @ W.T + bias, if ``value`` is a whole weight W (or ``transposed``, W.T)."""
    return value.multiplier(transposed) if hasattr(value, "multiplier") else None


def _with_addend(multiply: Multiply, x: Tensor, addend: Tensor | None, outputs: int) -> Tensor:
    if addend is None or addend.shape == (outputs,):
        return multiply(x, addend)
    return multiply(x, None) + addend


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    multiply = _multiplier(weight, False)
    return None if multiply is None else _with_addend(multiply, input, bias, weight.shape[0])


def _matmul(left: Tensor, right: Tensor) -> Tensor | None:
    if (multiply := _multiplier(right, True)) is not None:
        return multiply(left, None)
    if (multiply := _multiplier(left, False)) is not None:
        return (
            multiply(right, None) if right.dim() < 2 else multiply(right.mT, None).mT.contiguous()
        )
    return None


def _conv(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    convolve = weight.convolver() if hasattr(weight, "convolver") else None
    return None if convolve is None else convolve(input, *args, **kwargs)


def packed_product(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of the call, or ``None`` if it is no such product."""
    if func in _LINEAR:
        return _linear(*args, **kwargs)
    if func in _CONV:
        return _conv(*args, **kwargs)
    if kwargs:
        return None
    if func in _MATMUL:
        return _matmul(args[0], args[1])
    if func is Tensor.__rmatmul__:
        return _matmul(args[1], args[0])
    if func in _ADDMM and (multiply := _multiplier(args[2], True)) is not None:
        return _with_addend(multiply, args[1], args[0], args[2].shape[1])
    return None
