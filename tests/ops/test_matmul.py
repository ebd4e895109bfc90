"""The operators that follow torch.matmul's rules."""

import pytest
import torch
from helpers import (
    assert_same_bits,
    input_counts,
    laid_out,
    layouts,
    ops,
    output_counts,
    random_values,
    row_counts,
    seeds,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

from torch_fakelowp import reference

SHAPES = [
    ((5,), (5,)),
    ((5,), (5, 3)),
    ((4, 5), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 4, 5), (5,)),
    ((2, 4, 5), (5, 3)),
    ((4, 5), (2, 5, 3)),
    ((7, 1, 4, 5), (6, 5, 3)),
    ((9, 40, 50), (9, 50, 60)),
    ((0, 4, 5), (1, 5, 3)),
    ((2, 4, 0), (2, 0, 3)),
]


def small_integers(shape):
    return torch.randint(-3, 4, shape).float()


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_shapes_and_broadcasting(a_shape, b_shape, dtype):
    a, b = small_integers(a_shape).to(dtype), small_integers(b_shape).to(dtype)
    if b.dim() > 1:
        b = b.mT.contiguous().mT
    expected = a @ b
    torch.testing.assert_close(ops.fp16_matmul(a, b), expected, rtol=0, atol=0)
    for c in map(small_integers, [(), expected.shape[-1:], expected.shape]):
        y = ops.float_matmul(a, b, c, alpha=2.0, beta=-1.0)
        torch.testing.assert_close(y, 2 * expected - c.to(dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_beta_of_zero_ignores_c(dtype):
    a = torch.ones(2, 2, dtype=dtype)
    assert torch.equal(ops.float_matmul(a, a, a * float("nan"), beta=0.0), a @ a)


@given(
    seed=seeds,
    shape=st.tuples(row_counts, input_counts, output_counts),
    kind=value_kinds,
    layout=layouts,
    accumulate=st.sampled_from(["fp16", "fp32"]),
    chunk=st.sampled_from([0, 5, 128, 300]),
    clamp=st.booleans(),
)
def test_matches_reference(isa, seed, shape, kind, layout, accumulate, chunk, clamp):
    torch.manual_seed(seed)
    m, k, n = shape
    a, b = random_values(kind, m, k), laid_out(random_values(kind, k, n), layout)
    options = {"accumulate": accumulate, "chunk": chunk, "clamp": clamp}
    assert_same_bits(ops.fp16_matmul(a, b, **options), reference.fp16_matmul(a, b, **options))
    assert_same_bits(ops.float_matmul(a, b), reference.float_linear(a, b.t()))
