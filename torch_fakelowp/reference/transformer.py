"""Attention and rotary positions. A block operator only chains these and the other references."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, fused_multiply_add, quiet
from .floats import float_linear
from .functions import power_of_two

_LOG2_OF_E = np.float32(1.44269502)
_HIDDEN = np.float32(-1e38)


@quiet
def rotary_tables(positions: Any, frequencies: Any, scale: float = 1.0) -> tuple[Floats, Floats]:
    """Each angle is a float32 product. Its cosine and sine are Taylor's series in float64."""
    angle = (as_float32(positions)[..., None] * as_float32(frequencies)).astype(np.float64)
    quarter_turn, its_error = float.fromhex("0x1.921fb6p0"), float.fromhex("-0x1.777a5cf72cecep-25")
    quarters = np.rint(angle / (quarter_turn + its_error))
    rest = (angle - quarters * quarter_turn) - quarters * its_error
    cos = sin = np.ones_like(rest)
    for n in range(12, 0, -2):
        cos = 1 - cos * (rest * rest) * (1 / (n * (n - 1)))
        sin = 1 - sin * (rest * rest) * (1 / (n * (n + 1)))
    sin = sin * rest
    quadrant = (quarters % 4).astype(np.int64)
    turned = (
        np.choose(quadrant, [cos, -sin, -cos, sin]),
        np.choose(quadrant, [sin, cos, -sin, -cos]),
    )
    cosines, sines = (np.tile(as_float32(half) * np.float32(scale), 2) for half in turned)
    return cosines, sines


def _attend(scores: Floats, values: Floats) -> Floats:
    """One head. The scores count in powers of two."""
    largest = np.fmax.reduce(scores, axis=1, keepdims=True, initial=-np.inf)
    exponents = scores - np.where(largest == -np.inf, np.float32(0), largest)
    weights = np.where(exponents < -64, np.float32(0), power_of_two(np.maximum(exponents, -64)))
    units = np.rint(np.nan_to_num(weights) * np.float32(2**22)).astype(np.int64)
    total = as_float32(units.sum(axis=1, keepdims=True))
    sums = np.zeros((len(scores), values.shape[1]), np.float32)
    for weight, value in zip(weights.T[..., None], values, strict=True):
        sums = np.where(weight == 0, sums, fused_multiply_add(weight, value, sums))
    return sums * as_float32(np.where(total == 0, 0, np.float32(2**22) / total)) + np.float32(0)


@quiet
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    window: int = 0,
    scale: float | None = None,
) -> Floats:
    """Takes (batch, heads, positions, features), and gives (batch, positions, heads, features)."""
    query, key, value = map(as_float32, (query, key, value))
    batch, heads, queries, size = query.shape
    keys, sharers = key.shape[2], heads // key.shape[1]
    query = query * (np.float32(1 / np.sqrt(size) if scale is None else scale) * _LOG2_OF_E)
    distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    in_reach = (distance >= 0) & (distance < (window or keys)) if causal else True
    mask = np.broadcast_to(True if mask is None else mask, (batch, heads, queries, keys))
    y = np.zeros((batch, queries, heads, value.shape[3]), np.float32)
    for sequence, head in np.ndindex(batch, heads):
        scores = float_linear(query[sequence, head], key[sequence, head // sharers])
        seen = mask[sequence, head]
        if mask.dtype != bool:
            scores, seen = scores + as_float32(seen) * _LOG2_OF_E, ~(as_float32(seen) <= _HIDDEN)
        scores = np.where(seen & in_reach, scores, -np.float32(np.inf))
        y[sequence, :, head] = _attend(scores, value[sequence, head // sharers])
    return y
