"""Caffe2's fp16 arithmetic."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet, relu_if, runs

HALF_MAX = np.float32(65504)


def _round_half(v: Floats) -> Floats:
    return v.astype(np.float16).astype(np.float32)


def _flush(v: Floats) -> Floats:
    """Subnormals, -0 and NaN become +0."""
    return np.where(np.abs(v) >= 2.0**-14, v, np.float32(0))


def _half_input(values: Any, clamp: bool) -> Floats:
    v = as_float32(values)
    if clamp:  # by comparisons, since fmin treats a signalling NaN unlike a quiet one
        v = np.maximum(np.where(v < HALF_MAX, v, HALF_MAX), -HALF_MAX)
    return _round_half(v)


def _half_pass(c: Floats, a: Floats, b: Floats, accumulate: str, chunk: int) -> Floats:
    """Adds a @ b.T onto c."""

    def add_product(total: Floats, k: int) -> Floats:
        if accumulate == "fp32":
            return total + np.outer(a[:, k], b[:, k])
        product = _flush(_round_half(np.outer(_flush(a[:, k]), _flush(b[:, k]))))
        return _round_half(total + product) if chunk else _flush(_round_half(total + product))

    for run in runs(a.shape[1], chunk):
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


@quiet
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
    return relu_if(relu, c)


def fp16_matmul(
    a: Any, b: Any, *, accumulate: str = "fp16", chunk: int = 0, clamp: bool = True
) -> Floats:
    """One pass for a @ b, of two matrices. ``clamp`` also applies to the result."""
    y = fp16_linear(a, np.asarray(b).T, accumulate=accumulate, chunk=chunk, clamp=clamp)
    return _half_input(y, clamp)
