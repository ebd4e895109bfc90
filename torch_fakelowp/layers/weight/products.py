"""Recognizes a product with a layer's whole weight, which the layer's operator can compute."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ...native.library import ops
from ..nested import is_nested, map_rows

aten = torch.ops.aten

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
_EXACT_MATMUL = ops.float_matmul.default  # which the exact mode calls in place of all of these
_ADDMM = (torch.addmm, Tensor.addmm, aten.addmm.default)


class Operand(Protocol):
    """What a weight's ``_operand(transposed)`` gives, if it is a whole one or its transpose."""

    shape: tuple[int, ...]
    layout: str

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """What a linear layer with this weight gives."""

    def convolve(self, x: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        """It takes the arguments of ``F.conv2d``, less the weight."""


def _operand(value: Any, transposed: bool) -> Operand | None:
    return value._operand(transposed) if hasattr(value, "_operand") else None


def _matrix(value: Any, has_inputs_last: bool) -> Operand | None:
    """``value`` as the weight of a linear layer, if it has the inputs on this side."""
    for layout, transposed in (("linear", not has_inputs_last), ("transposed", has_inputs_last)):
        operand = _operand(value, transposed)
        if operand is not None and operand.layout == layout and len(operand.shape) == 2:
            return operand
    return None


def _multiply(matrix: Operand, x: Tensor, addend: Tensor | None) -> Tensor:
    if is_nested(x):
        return map_rows(lambda rows: _multiply(matrix, rows, addend), x)
    if addend is None or addend.shape == (matrix.shape[matrix.layout == "transposed"],):
        return matrix.multiply(x, addend)
    return matrix.multiply(x, None) + addend


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    matrix = _matrix(weight, True)
    return None if matrix is None else _multiply(matrix, input, bias)


def _matmul(left: Tensor, right: Tensor) -> Tensor | None:
    if (matrix := _matrix(right, False)) is not None:
        return _multiply(matrix, left, None)
    if (matrix := _matrix(left, True)) is None:
        return None
    if right.dim() < 2:
        return matrix.multiply(right, None)
    return matrix.multiply(right.mT, None).mT.contiguous()


def _conv(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    kernel = _operand(weight, False)
    if kernel is None or kernel.layout != "conv":
        return None
    if input.dim() < len(kernel.shape):  # one image, without a batch
        return kernel.convolve(input[None], *args, **kwargs)[0].contiguous()
    return kernel.convolve(input, *args, **kwargs)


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
    if func is _EXACT_MATMUL and (matrix := _matrix(args[1], False)) is not None:
        return _multiply(matrix, args[0], args[2] if len(args) > 2 else None)
    if func is Tensor.__rmatmul__:
        return _matmul(args[1], args[0])
    if func in _ADDMM and (matrix := _matrix(args[2], False)) is not None:
        return _multiply(matrix, args[1], args[0])
    return None
