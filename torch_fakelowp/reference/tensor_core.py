"""NVIDIA's matrix instructions."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet, relu_if, runs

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


@quiet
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
        _round_to(as_float32(v).astype(np.float64), inputs, rounding) for v in (a, np.asarray(b).T)
    )
    c = np.broadcast_to(as_float32(c), (len(a), len(b)))
    products = TENSOR_CORES[gpu, inputs, accumulate][0]

    def chain(run: range, start: Any) -> Floats:
        total = _round_to(start.astype(np.float64), accumulate)
        for k in run[::products]:
            step = slice(k, k + products)
            total = _tensor_core_step(a[:, step], b[:, step], total, gpu, inputs, accumulate)
        return as_float32(total)

    if not promote:
        return chain(range(a.shape[1]), c)
    for run in runs(a.shape[1], promote):
        c = c + chain(run, np.zeros(c.shape))
    return as_float32(c)


def fp8_scales(v: Floats, inputs: str) -> Floats:
    largest = np.abs(v).max(axis=1, keepdims=True, initial=0)
    scale = np.maximum(
        largest / np.float32(_FORMATS[inputs][2]), np.finfo(np.float32).smallest_subnormal
    )
    return np.where(largest == 0, np.float32(1), scale)


@quiet
def tensor_core_linear(
    x: Any, w: Any, bias: Any = None, *, inputs: str = "fp16", relu: bool = False, **core: Any
) -> Floats:
    """``core`` is as for `tensor_core_matmul`."""
    x, w = as_float32(x), as_float32(w)
    if inputs in _FP8:
        x_scale, w_scale = fp8_scales(x, inputs), fp8_scales(w, inputs)
        y = tensor_core_matmul(x / x_scale, (w / w_scale).T, inputs=inputs, **core)
        y = y * (x_scale * w_scale.T)
    else:
        y = tensor_core_matmul(x, w.T, inputs=inputs, **core)
    return relu_if(relu, y if bias is None else y + as_float32(bias))
