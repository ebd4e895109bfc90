"""Packed float weights."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, fused_multiply_add, quiet, relu_if


@quiet
def float_linear(
    x: Any, w: Any, bias: Any = None, *, alpha: float = 1.0, beta: float = 1.0, relu: bool = False
) -> Floats:
    """One chain of fused multiply-adds for each output. ``w`` holds the values as stored."""
    x, w = as_float32(x), as_float32(w)
    sums = np.zeros((len(x), len(w)), np.float32)
    for k in range(x.shape[1]):
        sums = fused_multiply_add(x[:, k, None], w[:, k], sums)
    y = as_float32(alpha) * sums
    if bias is not None and as_float32(beta) != 0:
        y = y + as_float32(beta) * as_float32(bias)
    return relu_if(relu, y)
