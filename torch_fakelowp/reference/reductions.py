"""Sums, means, softmax and sorting."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet, running_sums
from .elementary import Doubles, elementary, log_of_doubles

LONGEST_FLOAT32_MEAN = 16384


@quiet
def axis_sum(x: Any, axis: int) -> Doubles:
    """The operator ``sum``, which keeps the axis."""
    return running_sums(np.asarray(x, np.float64), axis)


@quiet
def mean(x: Any, axis: int) -> Floats:
    x = as_float32(x)
    count = x.shape[axis]
    sums = running_sums(x, axis) if count <= LONGEST_FLOAT32_MEAN else axis_sum(x, axis)
    return as_float32(sums / sums.dtype.type(count))


@quiet
def softmax(x: Any, log: bool = False) -> Floats:
    """Over the last axis. The terms are summed as integers, in units of 2^-44."""
    x = as_float32(x)
    shifted = x - x.max(-1, keepdims=True)
    terms = elementary(shifted, "exp")
    units = np.rint(np.nan_to_num(terms) * np.float32(2**44)).astype(np.int64).astype(object)
    total = units.sum(-1, keepdims=True).astype(np.float64) * 2.0**-44
    total = np.where(np.isnan(terms).any(-1, keepdims=True), np.nan, total)
    return shifted - as_float32(log_of_doubles(total)) if log else terms * as_float32(1 / total)


def sort_order(x: Any, descending: bool = False) -> Any:
    """The indices of ``sort`` along the last axis. ``topk`` has the first of them."""
    x = np.asarray(x, np.float64)
    sign = -1 if descending else 1
    return np.lexsort((sign * np.where(np.isnan(x), 0, x), sign * np.isnan(x)))
