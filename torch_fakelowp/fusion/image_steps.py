"""The steps of an image plan that call our operators in place of a model's modules.

Between two convolutions the caches have lost Python's objects, so each attribute that is read
costs time. A step therefore reads its module once; a plan is made anew when a module changes.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.conv import CONV_TYPES
from ..native.library import ops

NO_NORM = (None, None, None, None, 0.0)


def has_channels_last(x: Tensor) -> bool:
    """Never so in one dimension, where torch's convolutions give contiguous results."""
    return x.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous()


@dataclass
class Chain:
    """A convolution with what it has taken over."""

    layer: Any
    norm: tuple[Any, ...] = NO_NORM
    function: str | None = None

    @staticmethod
    def takes(layer: Any) -> bool:
        return (
            type(layer) in CONV_TYPES  # a subclass has code of its own
            and not layer.config.operator_options()
            and layer.padding_mode == "zeros"
            and not isinstance(layer.padding, str)
        )

    def __post_init__(self) -> None:
        layer = self.layer
        window = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        self._operands = layer.packed, layer.bias, *window, layer.groups, *self.norm, self.function
        self._dimensions = len(layer.kernel_size) + 2
        self._channels = layer.out_features
        # Along each axis, the result's size is (size + growth) // stride.
        self._axes = [
            (2 * padding - (taps - 1) * dilation - 1 + stride, stride)
            for taps, stride, padding, dilation in zip(*window, strict=False)
        ]

    def __call__(
        self, x: Tensor, addend: Tensor | None = None, channels_last: bool = True
    ) -> Tensor:
        is_float_batch = x.dtype == torch.float32 and x.dim() == self._dimensions
        if is_float_batch and (addend is None or self._fits(x, addend)):
            return ops.conv_block.default(x, *self._operands, addend, channels_last)
        y = self._unfused(x, addend)
        return y if channels_last else y.contiguous()

    def _fits(self, x: Tensor, addend: Tensor) -> bool:
        """An addition may broadcast, which the operator cannot."""
        count, _, *sizes = x.shape
        axes = zip(sizes, self._axes, strict=False)
        sizes = [(size + growth) // stride for size, (growth, stride) in axes]
        return addend.dtype == x.dtype and addend.shape == (count, self._channels, *sizes)

    def _unfused(self, x: Tensor, addend: Tensor | None) -> Tensor:
        y = self.layer(x)
        y = y if self.norm[0] is None else ops.batch_norm(y, *self.norm)
        y = y if addend is None else y + addend
        return y if self.function is None else ops.apply_function(y, self.function)


class MaxPool:
    """torch's has the same bits, but spends most of its time on noting where each maximum was."""

    @staticmethod
    def takes(pool: Any) -> bool:
        if type(pool) is not nn.MaxPool2d or pool.ceil_mode:
            return False
        window = _window_of(pool)
        # torch refuses most others, and should go on saying why.
        are_pairs = all([*map(type, pair)] == [int, int] for pair in window)
        return are_pairs and all(2 * window[2][axis] <= window[0][axis] for axis in range(2))

    def __init__(self, pool: Any) -> None:
        self._pool, self._window = pool, _window_of(pool)

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 and _pools_to_channels_last(x):
            return ops.max_pool.default(x, *self._window)
        return self._pool(x)


def _pools_to_channels_last(x: Tensor) -> bool:
    """Whether torch's result is sure to have the layout that ours always has."""
    is_dense = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
    return is_dense and x.stride(0) > x.stride(2) > x.stride(3) > x.stride(1)


def _window_of(pool: nn.MaxPool2d) -> list[list[int]]:
    settings: list[Any] = [pool.kernel_size, pool.stride, pool.padding, pool.dilation]
    return [list(value) if isinstance(value, (list, tuple)) else [value] * 2 for value in settings]
