"""What the schemes' references share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Overflow, NaN and subnormals are part of the arithmetic.
quiet = np.errstate(all="ignore")


def as_float32(values: Any) -> Floats:
    return np.asarray(values).astype(np.float32)


def fused_multiply_add(a: Floats, b: Any, c: Any) -> Floats:
    """a * b + c with one rounding. Rounding to odd in float64 first makes two roundings safe."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return as_float32(np.where(inexact_and_even, np.nextafter(total, error * np.inf), total))


def polynomial(coefficients: Sequence[float], x: Floats) -> Floats:
    """By Horner's rule with fused multiply-adds. The coefficients start at the constant term."""
    total = np.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fused_multiply_add(total, x, np.float32(coefficient))
    return total


def running_sums(x: NDArray[Any], axis: int) -> NDArray[Any]:
    """16 running sums take the values in turn, and are then folded in half four times."""
    x = np.moveaxis(x, axis, 0)
    sums = np.zeros((16, *x.shape[1:]), x.dtype)
    for first in range(0, len(x), 16):
        values = x[first : first + 16]
        sums[: len(values)] += values
    for half in (8, 4, 2, 1):
        sums = sums[:half] + sums[half:]
    return np.moveaxis(sums, 0, axis)


def relu_if(relu: bool, y: Floats) -> Floats:
    return np.where(y < 0, np.float32(0), y) if relu else y


def runs(size: int, length: int) -> list[range]:
    """0 to ``size`` in runs of ``length``, or in one run if that is 0."""
    length = length or size or 1
    return [range(start, min(start + length, size)) for start in range(0, size, length)]
