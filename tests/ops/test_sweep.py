"""One tester for every kernel: it walks M, N and K across each tile edge, against the reference.

A scheme takes (m, k, n, turn) and returns our result and the reference's. ``turn`` counts the
shapes, and rotates through strides, zero points and sparsities.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import assert_same_bits, keep_blocks, laid_out, ops, quantized_weight

from torch_fakelowp import reference


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


SHAPES = [
    *((m, 37, 83) for m in [*range(1, 15), *around(16, 24, 32, 64, 132, 264)]),
    *((m, 37, n) for m in (1, 2, 7) for n in around(1, 4, 8, 16, 32, 48, 64, 128, 512)),
    *((m, k, 19) for m in (1, 7) for k in around(1, 4, 8, 16, 32, 64, 128, 256, 512, 1024)),
    (3, 4097, 17),
]


def strided(matrix, turn):
    return laid_out(matrix, ["contiguous", "transposed", "stepped", "offset"][turn % 4])


def integer_weight(n, k, turn, block=(1, 1), density=1):
    zero_point = torch.randint(-128, 128, (n,), dtype=torch.int8) * (turn % 3 == 0)
    limit = 128 if turn % 5 < 3 else 40  # small weights take the paired int16 path
    values = torch.randint(-limit, limit, (n, k), dtype=torch.int8)
    return keep_blocks(values, block, density, zero_point[:, None]), torch.rand(n) + 0.1, zero_point


def int8(m, k, n, turn, groups=1, blocking=None, outlier_bits=None, **options):
    weight = integer_weight(groups * n, k, turn)
    packed = ops.int8_pack(*weight, groups=groups, blocking=blocking, outlier_bits=outlier_bits)
    assert torch.equal(ops.unpack_quantized(packed)[0], weight[0])
    plain = replace(quantized_weight(*weight), groups=groups, outlier_bits=outlier_bits)
    bias = torch.randn(groups * n)
    if "activations" in options:
        x = strided(torch.randn(m, groups * k), turn)
        return ops.int8_linear(x, packed, bias, **options), reference.int8_linear(
            x, plain, bias, **options
        )
    x = (
        strided(torch.randint(256, (m, groups * k), dtype=torch.uint8), turn),
        0.01,
        turn * 37 % 256,
    )
    return (
        ops.int8_linear_quantized(*x, packed, bias, **options),
        reference.int8_linear_quantized(*x, plain, bias, **options),
    )


def rotated(m, k, n, turn):
    x, w, bias = strided(torch.randn(m, k), turn), torch.randn(n, k), torch.randn(n)
    relu = turn % 3 == 0
    y = ops.rotated_int8_linear(x, ops.rotated_int8_pack(strided(w, turn // 4)), bias, relu=relu)
    return y, reference.rotated_int8_linear(
        x, reference.quantize_rotated_weight(w), bias, relu=relu
    )


def int4(m, k, n, turn):
    x, w, bias = strided(torch.randn(m, k), turn), torch.randn(n, k), torch.randn(n)
    y = ops.int4_linear(x, ops.int4_pack(strided(w, turn // 4)), bias)
    return y, reference.int4_linear(x, reference.quantize_int4_weight(w), bias)


def sparse(m, k, n, turn, block):
    weight = integer_weight(n, k, turn, block, [0, 0.1, 0.3, 0.6, 1][turn % 5])
    packed = ops.sparse_pack(*weight, block=block, index_bits=[None, 16, 32][turn // 3 % 3])
    x = strided(torch.randn(m, k), turn)
    return ops.sparse_linear(x, packed), reference.int8_linear(
        x, quantized_weight(*weight), activations="row"
    )


def fp16(m, k, n, turn, scale=1, **options):
    x, w, bias = strided(torch.randn(m, k) * scale, turn), torch.randn(n, k), torch.randn(n)
    y = (
        ops.fp16_linear(x, ops.fp16_pack(w), bias, **options)
        if turn % 3
        else ops.fp16_fc(x, w, bias, **options)
    )
    return y, reference.fp16_linear(x, w, bias, **options)


def floating(m, k, n, turn, dtype):
    x, w, bias = strided(torch.randn(m, k), turn), torch.randn(n, k).to(dtype), torch.randn(n)
    y = ops.float_linear(x, ops.float_pack(w, dtype=dtype), bias)
    return y, reference.float_linear(x, w.float(), bias)


def tensor_core(m, k, n, turn, inputs, **options):
    x, w, bias = strided(torch.randn(m, k), turn), torch.randn(n, k), torch.randn(n)
    y = ops.tensor_core_linear(x, ops.tensor_core_pack(w, inputs=inputs), bias, **options)
    return y, reference.tensor_core_linear(x, w, bias, inputs=inputs, **options)


SCHEMES = {
    "H100 fp16": partial(tensor_core, inputs="fp16"),
    "H100 e4m3": partial(tensor_core, inputs="e4m3", promote=96),
    "group": partial(int8, activations="group"),
    "row": partial(int8, activations="row"),
    "int16": partial(int8, activations="int16"),
    "requantized": partial(int8, y_scale=3.0, y_zero_point=100, relu=True),
    "int16 sums": partial(int8, accumulate="int16", spill=256),
    "int16 sums, short spill": partial(int8, activations="row", accumulate="int16", spill=6),
    "int16 sums, outliers": partial(int8, accumulate="int16", spill=64, outlier_bits=5, groups=2),
    "group, outliers": partial(int8, activations="group", outlier_bits=7, groups=3),
    "row, outliers": partial(int8, activations="row", outlier_bits=1),
    "int16, outliers": partial(int8, activations="int16", outlier_bits=4),
    "group, foreign tiles": partial(int8, activations="group", blocking=[6, 5, 3], groups=2),
    "rotated": rotated,
    "int4": int4,
    "sparse 1x4": partial(sparse, block=(1, 4)),
    "sparse 8x1": partial(sparse, block=(8, 1)),
    "sparse 8x3": partial(sparse, block=(8, 3)),
    "sparse 3x2": partial(sparse, block=(3, 2)),
    "fp16 sums": fp16,
    "fp16 sums, one run": partial(fp16, chunk=0),
    "fp16 sums, near overflow": partial(fp16, scale=5000, chunk=100),
    "fp16 sums, one run, near overflow": partial(fp16, scale=5000, chunk=0),
    "fp32 sums": partial(fp16, accumulate="fp32"),
    "float32": partial(floating, dtype=torch.float32),
    "float16": partial(floating, dtype=torch.float16),
    "bfloat16": partial(floating, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_edge(isa, scheme):
    for turn, shape in enumerate(SHAPES):
        try:
            assert_same_bits(*SCHEMES[scheme](*shape, turn))
        except AssertionError as error:
            raise AssertionError(f"(M, K, N) = {shape}, turn {turn}") from error
