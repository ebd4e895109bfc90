"""Finds the largest running sum inside a layer's products, which is where fp16 overflows first."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..layers.experts import rows_by_slot
from ..native.library import ops
from ..schemes.base import Fp16Sums

_BLOCK = 32  # products; every step divides it
_SUMS_AT_ONCE = 1 << 20

# An M by K matrix, a K by N one, and a bias of N.
Operands = tuple[Tensor, Tensor, Tensor | None]


def _peak(values: Tensor) -> float:
    return values.abs().nan_to_num(0, torch.inf).max().item() if values.numel() else 0.0


def _search_block(
    a: Tensor, b: Tensor, before: Tensor, step: int, best: float
) -> tuple[Tensor, float]:
    """The sums after these products, and the largest on the way if that is above ``best``.

    A sum goes out to its peak and back to its end, and each product adds its size to that way. So
    two matrix products bound every peak, and only the few that could be the largest are traced.
    """
    after = before.addmm(a, b)
    best = max(best, _peak(after))
    ways = (before.abs() + after.abs()).addmm_(a.abs(), b.abs())
    rows, columns = (ways > 2 * best).nonzero(as_tuple=True)
    sums = (a[rows] * b.mT[columns]).cumsum(1) + before[rows, columns, None]
    return after, max(best, _peak(sums[:, step - 1 :: step]))


def largest_sum(a: Tensor, b: Tensor, bias: Tensor | None, order: Fp16Sums, best: float) -> float:
    """In ``a @ b`` of two matrices, added in this order without rounding; at least ``best``."""
    if not a.numel() or not b.numel():
        return best
    a, b = a.float(), b.float()
    if order.step == 1:
        best = max(best, _peak(a.abs().amax(0) * b.abs().amax(1)))
    start = bias.float() if bias is not None and order.bias_first else a.new_zeros(())
    for rows in a.split(max(_SUMS_AT_ONCE // b.shape[1], 1)):
        total = start.expand(len(rows), b.shape[1])
        length = order.run or len(b)
        for left, right in zip(rows.split(length, 1), b.split(length), strict=True):
            sums = torch.zeros_like(total) if order.run else total
            for block in zip(left.split(_BLOCK, 1), right.split(_BLOCK), strict=True):
                sums, best = _search_block(*block, sums, order.step, best)
            total = total + sums if order.run else sums
            best = max(best, _peak(total)) if order.totals else best
    return best


def _of_convolution(x: Tensor, packed: Tensor, bias: Any, *settings: Any) -> Iterator[Operands]:
    kernel_size, stride, padding, dilation = settings[:4]
    groups = settings[4] if len(settings) > 4 else 1  # arguments at their defaults are left out
    patches = F.pad(x, [side for each in reversed(padding) for side in (each, each)])
    for axis, (size, step, gap) in enumerate(zip(kernel_size, stride, dilation, strict=True), 2):
        patches = patches.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    biases = [None] * groups if bias is None else bias.chunk(groups)
    parts = patches.movedim(1, -1).chunk(groups, -1), ops.unpack(packed).chunk(groups), biases
    for images, weight, own in zip(*parts, strict=True):
        for image in images:
            yield image.reshape(-1, weight.shape[1]), weight.T, own


def _of_experts(
    x: Tensor, packed: Tensor, bias: Any, experts: Tensor, count: int, *_: Any
) -> Iterator[Operands]:
    rows = rows_by_slot(x, experts)
    biases = [None] * count if bias is None else bias.chunk(count)
    for expert, weight in enumerate(ops.unpack(packed).chunk(count)):
        yield rows[experts == expert], weight.T, biases[expert]


def _of_linear(x: Tensor, packed: Tensor, bias: Tensor | None = None) -> Iterator[Operands]:
    yield x.reshape(x.shape[:-1].numel(), x.shape[-1]), ops.unpack(packed).T, bias


def _of_matmul(a: Tensor, b: Tensor, *_: Any) -> Iterator[Operands]:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    lefts, rights = (t.expand(*batch, -1, -1).flatten(0, -3) for t in (a, b))
    for left, right in zip(lefts, rights, strict=True):
        yield left, right, None


_OPERANDS: dict[Any, Any] = {
    ops.fp16_linear.default: _of_linear,
    ops.tensor_core_linear.default: _of_linear,
    ops.conv.default: _of_convolution,
    ops.experts_linear.default: _of_experts,
    ops.fp16_matmul.default: _of_matmul,
    ops.tensor_core_matmul.default: _of_matmul,
}


class PartialSums(TorchDispatchMode):
    """Watches our operators, so it sees the real operands whatever a layer's own code does."""

    def __init__(self, order: Fp16Sums, largest: float) -> None:
        super().__init__()
        self._order, self.largest = order, largest

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or importing torch's compiler would take seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op in _OPERANDS:
            with torch.autocast("cpu", enabled=False):
                for a, b, bias in _OPERANDS[op](*args):
                    self.largest = largest_sum(a, b, bias, self._order, self.largest)
        return result
