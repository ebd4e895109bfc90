"""The arithmetic of every operator in plain NumPy. The kernels give these bits.

``x`` is M by K and ``w`` is N by K. Each float32 operation here is one rounding; integers are
exact.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Overflow, NaN and subnormals are part of the arithmetic.
_quiet = np.errstate(all="ignore")


def _float32(values: Any) -> Floats:
    return np.asarray(values).astype(np.float32)


def _relu_if(relu: bool, y: Floats) -> Floats:
    return np.where(y < 0, np.float32(0), y) if relu else y


def _runs(size: int, length: int) -> list[range]:
    """0 to ``size`` in runs of ``length``, or in one run if that is 0."""
    length = length or size or 1
    return [range(start, min(start + length, size)) for start in range(0, size, length)]


# fp16

HALF_MAX = np.float32(65504)


def _round_half(v: Floats) -> Floats:
    return v.astype(np.float16).astype(np.float32)


def _flush(v: Floats) -> Floats:
    """Subnormals, -0 and NaN become +0."""
    return np.where(np.abs(v) >= 2.0**-14, v, np.float32(0))


def _half_input(values: Any, clamp: bool) -> Floats:
    v = _float32(values)
    return _round_half(np.fmax(np.fmin(v, HALF_MAX), -HALF_MAX) if clamp else v)


def _half_pass(c: Floats, a: Floats, b: Floats, accumulate: str, chunk: int) -> Floats:
    """Adds a @ b.T onto c."""

    def add_product(total: Floats, k: int) -> Floats:
        if accumulate == "fp32":
            return total + np.outer(a[:, k], b[:, k])
        product = _flush(_round_half(np.outer(_flush(a[:, k]), _flush(b[:, k]))))
        return _round_half(total + product) if chunk else _flush(_round_half(total + product))

    for run in _runs(a.shape[1], chunk):
        t = np.zeros_like(c) if chunk else c
        for k in run:
            t = add_product(t, k)
        if not chunk:
            c = t
        elif accumulate == "fp32":
            c = c + t
        else:
            c = _round_half(_round_half(_flush(c)) + t)
    return _round_half(c)


@_quiet
def fp16_linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    accumulate: str = "fp16",
    chunk: int = 128,
    bias_first: bool = False,
    clamp: bool = True,
    relu: bool = False,
) -> Floats:
    """Caffe2's fakelowp layer: one pass for x @ w.T, and one for 1 times the bias."""
    passes = [(_half_input(x, clamp), _half_input(w, clamp))]
    if bias is not None:
        bias_pass = (np.ones((len(x), 1), np.float32), _half_input(bias, clamp)[:, None])
        passes.insert(0 if bias_first else 1, bias_pass)
    c = np.zeros((len(x), len(w)), np.float32)
    for a, b in passes:
        c = _half_pass(c, a, b, accumulate, chunk)
    return _relu_if(relu, c)


def fp16_matmul(
    a: Any, b: Any, *, accumulate: str = "fp16", chunk: int = 0, clamp: bool = True
) -> Floats:
    """One pass for a @ b, of two matrices. ``clamp`` also applies to the result."""
    y = fp16_linear(a, np.asarray(b).T, accumulate=accumulate, chunk=chunk, clamp=clamp)
    return _half_input(y, clamp)


# int8. A block-sparse weight gives the same results as the dense one, with "row" activations.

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


@_quiet
def quantize_weight(w: Any) -> QuantizedWeight:
    """Symmetric, with each row's largest magnitude at 127."""
    w = _float32(w)
    largest = np.abs(w).max(axis=1, initial=0)
    scale = np.maximum(largest / np.float32(127), np.finfo(np.float32).smallest_subnormal)
    scale = np.where(largest == 0, np.float32(1), scale)
    values = np.clip(np.rint(w / scale[:, None]), -127, 127).astype(np.int64)
    return QuantizedWeight(values, scale, np.zeros(len(w), np.int64))


def _round_in_bands(v: Floats) -> Floats:
    """Rounds each 32 values to 128 levels, with an integer step and offset."""
    result = np.empty_like(v)
    for run in _runs(v.shape[1], GROUP_SIZE):
        band = np.pad(v[:, run], ((0, 0), (0, GROUP_SIZE - len(run))))
        offset = np.floor(band.min(axis=1, keepdims=True))
        step = np.maximum(np.ceil((band.max(axis=1, keepdims=True) - offset) / 127), 1)
        level = np.rint((v[:, run] - offset) * (1 / step))
        result[:, run] = level * step + offset
    return result


@_quiet
def quantize_rows(x: Any, activations: str, groups: int = 1) -> QuantizedRows:
    """Quantizes each row by itself. A row with NaN or inf gets a magnitude of NaN."""
    x = _float32(x)
    finite = np.isfinite(x).all(axis=1, keepdims=True)
    x = np.where(finite, x, np.float32(0))

    # Dividing by a power of two brings any row near 1, so no later step overflows or underflows.
    exponent = np.frexp(np.abs(x).max(axis=1, keepdims=True, initial=0))[1] - 1
    magnitude = np.ldexp(np.float32(1), np.clip(exponent, -126, 126))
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
    for run in _runs(x.shape[1], spill):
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


def _rescale(x: QuantizedRows, weight: QuantizedWeight, bias: Any, **summing: Any) -> Floats:
    sums = int8_matmul(x.values, weight, x_zero_point=x.zero_point, **summing)
    y = _float32(sums) * (x.scale * weight.scale) * x.magnitude
    return y if bias is None else y + _float32(bias)


@_quiet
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
    return _relu_if(relu, _rescale(rows, weight, bias, **summing))


@_quiet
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
    rows = QuantizedRows(x, np.array(x_zero_point), _float32(x_scale), _float32(1))
    y = _relu_if(relu, _rescale(rows, weight, bias, **summing))
    if y_scale is None:
        return y
    levels = np.rint(y / _float32(y_scale)) + y_zero_point
    return np.minimum(np.fmax(levels, 0), 255).astype(np.uint8)


# float


def _fused_multiply_add(a: Floats, b: Floats, c: Floats) -> Floats:
    """a * b + c with one rounding. Rounding to odd in float64 first makes two roundings safe."""
    product = a.astype(np.float64) * b
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)
    inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return _float32(np.where(inexact_and_even, np.nextafter(total, error * np.inf), total))


@_quiet
def float_linear(
    x: Any, w: Any, bias: Any = None, *, alpha: float = 1.0, beta: float = 1.0, relu: bool = False
) -> Floats:
    """One chain of fused multiply-adds for each output. ``w`` holds the values as stored."""
    x, w = _float32(x), _float32(w)
    sums = np.zeros((len(x), len(w)), np.float32)
    for k in range(x.shape[1]):
        sums = _fused_multiply_add(x[:, k, None], w[:, k], sums)
    y = _float32(alpha) * sums
    if bias is not None and _float32(beta) != 0:
        y = y + _float32(beta) * _float32(bias)
    return _relu_if(relu, y)


# Tensor cores

# Fraction bits, least exponent and largest value.
_FORMATS = {
    "fp16": (10, -14, 65504.0),
    "bf16": (7, -126, (2 - 2**-7) * 2.0**127),
    "tf32": (10, -126, (2 - 2**-10) * 2.0**127),
    "fp32": (23, -126, (2 - 2**-23) * 2.0**127),
    "e4m3": (3, -6, 448.0),
    "e5m2": (2, -14, 57344.0),
}
_FP8 = ("e4m3", "e5m2")
# GPUs, inputs, products in a step, fraction bits kept, and the exponent's floor for each sum.
_UNITS: list[tuple[str, str, int, int, dict[str, float]]] = [
    ("V100", "fp16", 4, 23, {"fp32": -np.inf, "fp16": -19}),
    ("A100 A2 Ada L40S", "fp16", 8, 24, {"fp32": -132, "fp16": -20}),
    ("A100 A2 Ada L40S", "bf16", 8, 24, {"fp32": -132}),
    ("A100 A2 Ada L40S", "tf32", 4, 24, {"fp32": -132}),
    ("Ada L40S", "e4m3 e5m2", 16, 13, {"fp32": -132, "fp16": -20}),
    ("H100 H200 B200", "fp16", 16, 25, {"fp32": -133, "fp16": -21}),
    ("H100 H200 B200", "bf16", 16, 25, {"fp32": -133}),
    ("H100 H200 B200", "tf32", 8, 25, {"fp32": -133}),
    ("H100 H200", "e4m3 e5m2", 32, 13, {"fp32": -133}),
]
TENSOR_CORES = {
    (gpu, inputs, accumulate): (products, bits, floor)
    for gpus, formats, products, bits, floors in _UNITS
    for gpu in gpus.split()
    for inputs in formats.split()
    for accumulate, floor in floors.items()
}


def _exponent(v: Any, name: str) -> Any:
    """Raised to the format's least; minus infinity for zero, which takes no part."""
    return np.where(v == 0, -np.inf, np.maximum(np.frexp(v)[1] - 1, _FORMATS[name][1]))


def _round_to(v: Any, name: str, rounding: Any = np.rint, most_bits: int = 23) -> Any:
    bits, least, largest = _FORMATS[name]
    place = 2.0 ** (np.maximum(_exponent(v, name), least) - min(bits, most_bits))
    v = rounding(v / place) * place
    return np.where(np.abs(v) > largest, np.copysign(largest if name in _FP8 else np.inf, v), v)


def _tensor_core_step(a: Any, b: Any, c: Any, gpu: str, inputs: str, accumulate: str) -> Any:
    """Adds a @ b.T onto c. float64 holds every product and sum here exactly."""
    _, bits, floor = TENSOR_CORES[gpu, inputs, accumulate]
    terms = np.dstack([a[:, None] * b, c])
    exponents = np.dstack(
        [_exponent(a, inputs)[:, None] + _exponent(b, inputs), _exponent(c, accumulate)]
    )
    unit = 2.0 ** (np.maximum(exponents.max(axis=2), max(floor, -300)) - bits)
    total = np.trunc(terms / unit[..., None]).sum(axis=2) * unit + 0.0  # an exact zero is +0
    return (
        _round_to(total, "fp16")
        if accumulate == "fp16"
        else _round_to(total, "fp32", np.trunc, bits)
    )


@_quiet
def tensor_core_matmul(
    a: Any,
    b: Any,
    c: Any = 0,
    *,
    gpu: str = "H100",
    inputs: str = "fp16",
    accumulate: str = "fp32",
    promote: int = 0,
) -> Floats:
    """a @ b + c, of two matrices, as a chain of matrix instructions."""
    rounding = np.trunc if inputs == "tf32" else np.rint
    a, b = (
        _round_to(_float32(v).astype(np.float64), inputs, rounding) for v in (a, np.asarray(b).T)
    )
    c = np.broadcast_to(_float32(c), (len(a), len(b)))
    products = TENSOR_CORES[gpu, inputs, accumulate][0]

    def chain(run: range, start: Any) -> Floats:
        total = _round_to(start.astype(np.float64), accumulate)
        for k in run[::products]:
            step = slice(k, k + products)
            total = _tensor_core_step(a[:, step], b[:, step], total, gpu, inputs, accumulate)
        return _float32(total)

    if not promote:
        return chain(range(a.shape[1]), c)
    for run in _runs(a.shape[1], promote):
        c = c + chain(run, np.zeros(c.shape))
    return _float32(c)


def _fp8_scales(v: Floats, inputs: str) -> Floats:
    largest = np.abs(v).max(axis=1, keepdims=True, initial=0)
    scale = np.maximum(
        largest / np.float32(_FORMATS[inputs][2]), np.finfo(np.float32).smallest_subnormal
    )
    return np.where(largest == 0, np.float32(1), scale)


@_quiet
def tensor_core_linear(
    x: Any, w: Any, bias: Any = None, *, inputs: str = "fp16", relu: bool = False, **core: Any
) -> Floats:
    """``core`` is as for `tensor_core_matmul`."""
    x, w = _float32(x), _float32(w)
    if inputs in _FP8:
        x_scale, w_scale = _fp8_scales(x, inputs), _fp8_scales(w, inputs)
        y = tensor_core_matmul(x / x_scale, (w / w_scale).T, inputs=inputs, **core)
        y = y * (x_scale * w_scale.T)
    else:
        y = tensor_core_matmul(x, w.T, inputs=inputs, **core)
    return _relu_if(relu, y if bias is None else y + _float32(bias))
