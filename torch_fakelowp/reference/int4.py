"""Four bits: rotated int8, in which each weight is one of 16 values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .common import Floats, Integers, as_float32, quiet
from .int8 import QuantizedWeight
from .rotated import (
    RotatedWeight,
    rotate_moments,
    rotate_weight,
    rotated_int8_linear,
    rotation_factors,
)

_MAGNITUDES = np.array([3, 9, 15, 22, 29, 38, 48, 64])
_LIMITS = np.finfo(np.float32)

int4_linear = rotated_int8_linear


def _nearest(weights: NDArray[np.float64]) -> Integers:
    """A tie goes away from zero, and 0 counts as positive."""
    midpoints = (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2
    magnitudes = _MAGNITUDES[np.searchsorted(midpoints, np.abs(weights), side="right")]
    return np.where(weights < 0, -magnitudes, magnitudes)


def _row_sums(values: NDArray[Any]) -> Any:
    """From the first column to the last. ``np.sum`` would choose an order of its own."""
    return np.pad(values, ((0, 0), (1, 0))).cumsum(axis=1)[:, -1]


def _scales(rotated: NDArray[np.float64]) -> Floats:
    """Two guesses are each refined once by least squares, and the better one wins."""

    def fit(guess: NDArray[np.float64]) -> tuple[Any, Any]:
        values = _nearest(rotated * (1 / guess)[:, None])
        products = _row_sums(rotated * values)
        scale = products / _row_sums(values * values)
        return scale, scale * products

    largest = np.abs(rotated).max(axis=1, initial=0)
    bell, by_bell = fit(np.sqrt(_row_sums(rotated * rotated) / rotated.shape[1]) / 23.4)
    peak, by_peak = fit(largest / 64)
    scale = np.where(by_peak > by_bell, peak, bell).clip(_LIMITS.smallest_subnormal, _LIMITS.max)
    return as_float32(np.where(largest == 0, 0, scale))


def _shares_of_errors(moments: NDArray[np.float64]) -> NDArray[np.float64]:
    """The part below the diagonal of L, where the damped moments are L D L^T."""
    energy = moments.diagonal().mean()
    lower = np.linalg.cholesky(moments / (energy or 1) + 0.1 * np.eye(len(moments)))
    return np.tril(lower / lower.diagonal(), -1)


@quiet
def quantize_int4_weight(
    w: Any, factors: Floats | None = None, moments: Any = None
) -> RotatedWeight:
    """With ``moments`` this is the method in float64. The operator's is in float32, so a few rows
    come out with other values, which are as good."""
    factors = rotation_factors(w) if factors is None else factors
    rotated = rotate_weight(w, factors)
    scale = _scales(rotated)
    if moments is not None:
        shares = _shares_of_errors(rotate_moments(moments, factors))
        scale = as_float32(scale * np.sqrt(1 + 0.0095 * (shares * shares).sum() / len(shares)))
    weights = rotated * np.where(scale > 0, 1 / scale.astype(np.float64), 0)[:, None]
    values = _nearest(weights)
    for k in reversed(range(len(factors) if moments is not None else 0)):
        errors = weights[:, k + 1 :] - values[:, k + 1 :]
        values[:, k] = _nearest(weights[:, k] + errors @ shares[k + 1 :, k])
    integers = QuantizedWeight(values, scale, np.zeros(len(values), np.int64))
    return RotatedWeight(integers, factors, np.shape(w)[1])
