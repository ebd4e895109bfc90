"""int8 weights. A block-sparse weight gives the dense one's results, with "row" activations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .common import Floats, Integers, as_float32, quiet, relu_if, runs

GROUP_SIZE = 32


@dataclass(frozen=True)
class QuantizedWeight:
    """Stands for (values - zero_point) * scale, with a scale and zero point for each output."""

    values: Integers
    scale: Floats
    zero_point: Integers
    groups: int = 1
    outlier_bits: int | None = None


@dataclass(frozen=True)
class QuantizedRows:
    """Stands for (values - zero_point) * scale * magnitude. All but values are columns."""

    values: Integers
    zero_point: Integers
    scale: Floats
    magnitude: Floats


@quiet
def quantize_weight(w: Any) -> QuantizedWeight:
    """Symmetric, with each row's largest magnitude at 127."""
    w = as_float32(w)
    largest = np.abs(w).max(axis=1, initial=0)
    scale = np.maximum(largest / np.float32(127), np.finfo(np.float32).smallest_subnormal)
    scale = np.where(largest == 0, np.float32(1), scale)
    values = np.clip(np.rint(w / scale[:, None]), -127, 127).astype(np.int64)
    return QuantizedWeight(values, scale, np.zeros(len(w), np.int64))


def _round_in_bands(v: Floats) -> Floats:
    """Rounds each 32 values to 128 levels, with an integer step and offset."""
    result = np.empty_like(v)
    for run in runs(v.shape[1], GROUP_SIZE):
        band = np.pad(v[:, run], ((0, 0), (0, GROUP_SIZE - len(run))))
        offset = np.floor(band.min(axis=1, keepdims=True))
        step = np.maximum(np.ceil((band.max(axis=1, keepdims=True) - offset) / 127), 1)
        level = np.rint((v[:, run] - offset) * (1 / step))
        result[:, run] = level * step + offset
    return result


def magnitudes_of(x: Floats) -> Floats:
    """A power of two that brings each row near 1, so that no later step overflows or underflows."""
    exponent = np.frexp(np.abs(x).max(axis=1, keepdims=True, initial=0))[1] - 1
    return np.ldexp(np.float32(1), np.clip(exponent, -126, 126))


@quiet
def quantize_rows(x: Any, activations: str, groups: int = 1) -> QuantizedRows:
    """Quantizes each row by itself. A row with NaN or inf gets a magnitude of NaN."""
    x = as_float32(x)
    finite = np.isfinite(x).all(axis=1, keepdims=True)
    x = np.where(finite, x, np.float32(0))

    magnitude = magnitudes_of(x)
    x = x / magnitude
    low = x.min(axis=1, keepdims=True, initial=0)
    high = x.max(axis=1, keepdims=True, initial=0)

    peak = np.float32({"row": 255, "int16": 32767, "group": 32000}[activations])
    span = high - low if activations == "row" else np.maximum(high, -low)
    gain = np.where(span == 0, np.float32(0), peak / span)
    zero_point = np.zeros_like(gain)
    if activations == "row":
        zero_point = np.rint(-low * gain)
        values = np.minimum(np.rint(x * gain) + zero_point, 255)
    elif activations == "int16":
        values = np.rint(x * gain)
    else:
        values = np.hstack([_round_in_bands(part) for part in np.hsplit(x * gain, groups)])
    return QuantizedRows(
        values.astype(np.int64),
        zero_point.astype(np.int64),
        np.abs(span) / peak,
        np.where(finite, magnitude, np.float32(np.nan)),
    )


def _saturate(v: Integers) -> Integers:
    return np.clip(v, -(2**15), 2**15 - 1)


def _int16_sums(x: Integers, w: Integers, spill: int) -> Integers:
    """FBGEMM's acc16 of x @ w.T."""
    total = np.zeros((len(x), len(w)), np.int64)
    for run in runs(x.shape[1], spill):
        s = np.zeros_like(total)
        for k in run[::2]:
            s = _saturate(s + _saturate(x[:, k : k + 2] @ w[:, k : k + 2].T))
        total += s
    return total


def int8_matmul(
    x: Any,
    weight: QuantizedWeight,
    *,
    x_zero_point: Any = 0,
    accumulate: str = "int32",
    spill: int = 256,
) -> Integers:
    """The sums of (x - x_zero_point) * (w - w_zero_point), exact unless int16 sums saturate."""
    parts = zip(
        np.hsplit(np.asarray(x, np.int64), weight.groups),
        np.split(weight.values, weight.groups),
        np.split(weight.zero_point, weight.groups),
        strict=True,
    )
    results = []
    for a, w, w_zero_point in parts:
        sums = (a - x_zero_point) @ (w - w_zero_point[:, None]).T
        if accumulate == "int16":
            # Only the product of the raw bytes, outliers aside, passes through int16.
            limit = 2 ** ((weight.outlier_bits or 8) - 1)
            tiles = np.where((-limit <= w) & (w < limit), w, 0)
            sums += _int16_sums(a, tiles, spill) - a @ tiles.T
        results.append(sums)
    return np.hstack(results)


def rescale(x: QuantizedRows, weight: QuantizedWeight, bias: Any, **summing: Any) -> Floats:
    sums = int8_matmul(x.values, weight, x_zero_point=x.zero_point, **summing)
    y = as_float32(sums) * (x.scale * weight.scale) * x.magnitude
    return y if bias is None else y + as_float32(bias)


@quiet
def int8_linear(
    x: Any,
    weight: QuantizedWeight,
    bias: Any = None,
    *,
    activations: str = "group",
    relu: bool = False,
    **summing: Any,
) -> Floats:
    """Float input, quantized on the fly. ``summing`` is as for `int8_matmul`."""
    rows = quantize_rows(x, activations, weight.groups)
    return relu_if(relu, rescale(rows, weight, bias, **summing))


@quiet
def int8_linear_quantized(
    x: Any,
    x_scale: float,
    x_zero_point: int,
    weight: QuantizedWeight,
    bias: Any = None,
    *,
    y_scale: float | None = None,
    y_zero_point: int = 0,
    relu: bool = False,
    **summing: Any,
) -> NDArray[Any]:
    """uint8 input, and float32 output or uint8 with ``y_scale``."""
    rows = QuantizedRows(x, np.array(x_zero_point), as_float32(x_scale), as_float32(1))
    y = relu_if(relu, rescale(rows, weight, bias, **summing))
    if y_scale is None:
        return y
    levels = np.rint(y / as_float32(y_scale)) + y_zero_point
    return np.minimum(np.fmax(levels, 0), 255).astype(np.uint8)
