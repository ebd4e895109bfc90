"""Packed float weights."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet, relu_if


def _fused_multiply_add(a: Floats, b: Floats, c: Floats) -> Floats:
    """a * b + c with one rounding. Rounding to odd in float64 first makes two roundings safe."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return as_float32(np.where(inexact_and_even, np.nextafter(total, error * np.inf), total))


@quiet
def float_linear(
    x: Any, w: Any, bias: Any = None, *, alpha: float = 1.0, beta: float = 1.0, relu: bool = False
) -> Floats:
    """One chain of fused multiply-adds for each output. ``w`` holds the values as stored."""
    x, w = as_float32(x), as_float32(w)
    sums = np.zeros((len(x), len(w)), np.float32)
    for k in range(x.shape[1]):
        sums = _fused_multiply_add(x[:, k, None], w[:, k], sums)
    y = as_float32(alpha) * sums
    if bias is not None and as_float32(beta) != 0:
        y = y + as_float32(beta) * as_float32(bias)
    return relu_if(relu, y)
