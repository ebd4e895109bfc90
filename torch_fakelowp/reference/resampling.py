"""Interpolation and average pooling along one axis. Positions and weights are found in float64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet

# An output's rows with their weights, and what their sum is divided by.
Taps = tuple[list[tuple[int, float]], int]


@quiet
def _mix(x: Any, axis: int, size: int, taps_of: Callable[[int], Taps]) -> Floats:
    rows = np.moveaxis(as_float32(x), axis, 0)
    y = np.zeros((size, *rows.shape[1:]), np.float32)
    for output in range(size):
        taps, divisor = taps_of(output)
        for row, weight in taps:
            y[output] += np.float32(weight) * rows[row] if weight else 0
        y[output] /= np.float32(divisor)
    return np.moveaxis(y, 0, axis)


def _keys_cubic(t: float, a: float) -> float:
    if t < 1:
        return ((a + 2) * t - (a + 3)) * t * t + 1
    return (((t - 5) * t + 8) * t - 4) * a if t < 2 else 0


def interpolate(
    x: Any,
    axis: int,
    size: int,
    cubic: bool = False,
    align_corners: bool = False,
    antialias: bool = False,
    scale: float | None = None,
) -> Floats:
    """Linear unless ``cubic``. The options are those of ``torch.nn.functional.interpolate``."""
    count, reach = np.shape(x)[axis], 1 + cubic
    uses_scale = scale is not None and (count != size or (cubic and not antialias))
    step = 1 / scale if scale and uses_scale else count / size
    if align_corners:
        step = (count - 1) / (size - 1) if size > 1 else 0

    def weight_at(offset: float) -> float:
        a = -0.5 if antialias else -0.75
        return _keys_cubic(abs(offset), a) if cubic else max(1 - abs(offset), 0)

    def plain(output: int) -> Taps:
        shift = 0 if align_corners else 0.5
        center = step * (output + shift) - shift
        center = min(center, count + 1) if cubic else min(max(center, 0), count - 1)
        rows = range(math.floor(center) + 1 - reach, math.floor(center) + 1 + reach)
        return [(min(max(row, 0), count - 1), weight_at(row - center)) for row in rows], 1

    def antialiased(output: int) -> Taps:
        center, width = step * (output + 0.5), max(step, 1)
        edges = (center - reach * width + 0.5, center + reach * width + 0.5)
        rows = range(*(int(min(max(edge, 0), count)) for edge in edges))
        weights = [weight_at((row + 0.5 - center) / width) for row in rows]
        total = np.cumsum([0, *weights])[-1]  # in order
        return [(row, total and w / total) for row, w in zip(rows, weights, strict=True)], 1

    return _mix(x, axis, size, antialiased if antialias else plain)


def average_pool(
    x: Any,
    axis: int,
    size: int,
    kernel: int = 0,
    stride: int = 1,
    padding: int = 0,
    count_padding: bool = True,
) -> Floats:
    """A kernel of 0 makes the windows adaptive."""
    count = np.shape(x)[axis]

    def window(output: int) -> Taps:
        start = output * stride - padding
        rows = range(start, min(start + kernel, count + padding))
        if kernel == 0:
            rows = range(output * count // size, -(-(output + 1) * count // size))
        inside = [(row, 1.0) for row in rows if 0 <= row < count]
        return inside, len(rows if count_padding else inside)

    return _mix(x, axis, size, window)
