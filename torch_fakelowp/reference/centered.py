"""Rotated int8 with the weight's common row kept apart, in float32."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .common import Floats, as_float32, quiet, relu_if
from .int8 import rescale
from .rotated import (
    RotatedWeight,
    damped,
    hadamard,
    rotate_rows,
    rotate_weight,
    rotation_factors,
    round_rotated_rows,
    round_rotated_weight,
    sum_in_order,
    unrotate,
)


@dataclass(frozen=True)
class CenteredWeight:
    """``rest`` is the weight less its ``projections`` on a ``direction`` of the rotated inputs."""

    rest: RotatedWeight
    direction: Floats
    projections: Floats
    coefficients: Floats


def _dot(left: NDArray[Any], right: NDArray[Any]) -> Any:
    """Over the last axis: in 16 lanes, and then the lanes in order."""
    terms = left * right
    by_lane = terms.reshape(*terms.shape[:-1], terms.shape[-1] // 16, 16)
    return sum_in_order(np.moveaxis(sum_in_order(np.moveaxis(by_lane, -2, 0)), -1, 0))


def _common_direction(sample: Floats, factors: Floats, previous: Floats | None) -> Floats | None:
    mean = sum_in_order(damped(sample.astype(np.float64))) / len(sample)
    rotated = rotate_weight(mean[None], factors)[0]
    if not rotated.any():
        return None
    direction = as_float32(rotated / np.sqrt(_dot(rotated, rotated)))
    if previous is not None:
        difference = direction.astype(np.float64) - previous
        direction = previous if _dot(difference, difference) <= 2.0**-7 else direction
    rows = rotate_weight(sample, factors)
    share_it = _dot(rows, direction) >= 0.625 * np.sqrt(_dot(rows, rows))
    return direction if 4 * share_it.sum() >= 3 * len(sample) else None


@quiet
def quantize_centered_weight(
    w: Any, factors: Floats | None = None, previous: Floats | None = None
) -> CenteredWeight | None:
    """``None`` if the weight stays plain. ``previous`` is an earlier weight's direction."""
    w = as_float32(w)
    if w.size == 0 or w.shape[1] > 65536:
        return None
    factors = rotation_factors(w) if factors is None else factors
    direction = _common_direction(w[:: -(-len(w) // 4096)], factors, previous)
    if direction is None:
        return None
    rotated = rotate_weight(w, factors)
    projections = _dot(rotated, direction)
    rest = rotated - projections[:, None] * direction
    integers = round_rotated_weight(rest)
    values, limits = integers.values.astype(np.float64), np.finfo(np.float32)
    along = _dot(values, direction)
    across = _dot(values, values) - along * along
    fitted = (_dot(values, rest) / across).clip(limits.smallest_subnormal, limits.max)
    scale = np.where(across > along * along, as_float32(fitted), integers.scale)
    floats = as_float32([projections, projections - scale * along])
    if np.abs(floats).max() > 2.0**96:
        return None
    rotated_rest = RotatedWeight(replace(integers, scale=scale), factors, w.shape[1])
    return CenteredWeight(rotated_rest, direction, *floats)


@quiet
def unpack_centered(weight: CenteredWeight) -> Floats:
    """The float weight that ``weight`` stands for."""
    sums = hadamard(weight.direction.astype(np.float64)[None])
    common_row = as_float32(sums * weight.rest.factors)[:, : weight.rest.inputs]
    return unrotate(weight.rest) + weight.coefficients[:, None] * common_row


@quiet
def centered_linear(
    x: Any, weight: CenteredWeight, bias: Any = None, *, relu: bool = False
) -> Floats:
    rotated, magnitude = rotate_rows(x, weight.rest.factors)
    projections = _dot(rotated, weight.direction)[:, None]
    rows = round_rotated_rows(rotated - projections * weight.direction, magnitude)
    common = projections * weight.projections * magnitude
    return relu_if(relu, rescale(rows, weight.rest.integers, bias) + common)
