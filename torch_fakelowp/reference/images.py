"""Convolutions, batch norm and the global average. ``x`` is (batch, channels, *axes)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .common import Floats, as_float32, quiet
from .int8 import rescale
from .rotated import RotatedWeight, quantize_rotated_image


@dataclass(frozen=True)
class Window:
    """Each has a number for each axis."""

    kernel_size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def patches(self, image: NDArray[Any], zero: Any = 0) -> NDArray[Any]:
        """With channels last. A patch has all the channels of its first tap, then the second's."""
        axes = tuple(range(len(self.kernel_size)))
        padded = np.pad(image, [*((p, p) for p in self.padding), (0, 0)], constant_values=zero)
        reach = (np.array(self.kernel_size) - 1) * self.dilation + 1
        steps = (slice(None, None, step) for step in (*self.stride, 1, *self.dilation))
        windows = sliding_window_view(padded, tuple(reach), axes)[tuple(steps)]
        return np.moveaxis(windows, len(axes), -1).reshape(*windows.shape[: len(axes)], -1)


def _by_image_and_group(x: Any, groups: int, apply: Callable[[Floats], Floats]) -> Floats:
    """``apply`` gives every output for a group's channels, and each group keeps its own."""

    def one_image(image: Floats) -> Floats:
        parts = enumerate(np.split(image, groups, -1))
        return np.concatenate([np.split(apply(part), groups, -1)[i] for i, part in parts], -1)

    return np.moveaxis(np.stack([*map(one_image, np.moveaxis(as_float32(x), 1, -1))]), -1, 1)


def conv(x: Any, linear: Callable[[Floats], Any], window: Window, groups: int = 1) -> Floats:
    """``linear`` is a scheme's linear layer, with the weight and the bias. A patch is its row."""

    def apply(image: Floats) -> Floats:
        patches = window.patches(image)
        rows = patches.reshape(-1, patches.shape[-1])
        return as_float32(linear(rows)).reshape(*patches.shape[:-1], -1)

    return _by_image_and_group(x, groups, apply)


@quiet
def rotated_conv(
    x: Any, weight: RotatedWeight, bias: Any, window: Window, groups: int = 1
) -> Floats:
    """For a weight of several taps. The image is rounded first, and a patch is made of integers."""

    def apply(image: Floats) -> Floats:
        pixels = quantize_rotated_image(image.reshape(-1, image.shape[-1]), weight.factors)
        patches = window.patches(
            pixels.values.reshape(*image.shape[:-1], -1), pixels.zero_point.item()
        )
        rows = replace(pixels, values=patches.reshape(-1, patches.shape[-1]))
        return rescale(rows, weight.integers, bias).reshape(*patches.shape[:-1], -1)

    return _by_image_and_group(x, groups, apply)


@quiet
def batch_norm(
    x: Any, mean: Any, variance: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Floats:
    scale = as_float32(1 if weight is None else weight) / np.sqrt(
        as_float32(variance) + np.float32(eps)
    )
    shift = as_float32(0 if bias is None else bias) - as_float32(mean) * scale
    return np.moveaxis(np.moveaxis(as_float32(x), 1, -1) * scale + shift, -1, 1)


@quiet
def average_pixels(x: Any) -> Floats:
    """Over the last two axes, whose values are added up in order."""
    x = as_float32(x)
    pixels = np.moveaxis(x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), -1, 0)
    total = sum(pixels, np.zeros(x.shape[:-2], np.float32))
    return as_float32(total / np.float32(len(pixels)))[..., None, None]
