import numpy as np
import pytest
import torch
from helpers import (
    assert_same_bits,
    error_of,
    float_dtypes,
    input_counts,
    laid_out,
    layouts,
    ops,
    output_counts,
    quantized_weight,
    random_values,
    relative_error,
    row_counts,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

from torch_fakelowp import reference

ACTIVATIONS = ["group", "row", "int16"]
shapes = st.tuples(row_counts, input_counts, output_counts)


def random_weight(kind, n, k):
    """Arguments for int8_pack."""
    if kind == "float":
        return (torch.randn(n, k),)
    if kind == "extreme":
        return (torch.tensor([-128, 127], dtype=torch.int8)[torch.randint(2, (n, k))],)
    dtype = getattr(torch, kind)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1
    values = torch.randint(low, high, (n, k), dtype=dtype)
    return values, torch.rand(n) + 0.01, torch.randint(low, high, (n,))


weight_kinds = st.sampled_from(["float", "float", "int8", "uint8", "extreme"])


@given(seeds, shapes, weight_kinds, layouts, st.integers(0, 255))
def test_matmul_equals_int64_arithmetic(isa, seed, shape, kind, layout, zero_point):
    torch.manual_seed(seed)
    m, k, n = shape
    x = laid_out(torch.randint(256, (m, k), dtype=torch.uint8), layout)
    values, *rest = random_weight(kind, n, k)
    y = ops.int8_matmul(x, ops.int8_pack(laid_out(values, layout), *rest), x_zero_point=zero_point)
    expected = reference.int8_matmul(x, quantized_weight(values, *rest), x_zero_point=zero_point)
    assert_same_bits(y, expected.astype(np.int32))


def test_matmul_is_exact_for_every_pair_of_bytes(isa):
    x = torch.arange(256, dtype=torch.uint8)[:, None].expand(256, 8)
    w = torch.arange(-128, 128, dtype=torch.int8)[:, None].expand(256, 8)
    assert torch.equal(ops.int8_matmul(x, ops.int8_pack(w)).long(), x.long() @ w.long().t())


def test_matmul_never_wraps(isa):
    x = torch.full((1, 140_000), 255, dtype=torch.uint8)
    w = torch.full((1, 140_000), 127, dtype=torch.int8)
    assert "4533900000, which does not fit" in error_of(ops.int8_matmul, x, ops.int8_pack(w))
    w[0, 70_001:] = -127
    assert ops.int8_matmul(x, ops.int8_pack(w)).item() == 2 * 255 * 127


@pytest.mark.parametrize("activations", ACTIVATIONS)
@given(
    seed=seeds,
    shape=shapes,
    kinds=st.tuples(value_kinds, weight_kinds),
    layout=layouts,
    dtype=float_dtypes,
    with_bias=st.booleans(),
    relu=st.booleans(),
)
def test_linear_matches_reference(
    isa, activations, seed, shape, kinds, layout, dtype, with_bias, relu
):
    torch.manual_seed(seed)
    m, k, n = shape
    x = laid_out(random_values(kinds[0], m, k).to(dtype), layout)
    weight = random_weight(kinds[1], n, k)
    bias = torch.randn(n).to(dtype) if with_bias else None
    options = {"activations": activations, "relu": relu}
    expected = reference.int8_linear(
        to_numpy(x), quantized_weight(*weight), to_numpy(bias), **options
    )
    y = ops.int8_linear(x, ops.int8_pack(*weight), bias, **options)
    assert_same_bits(y, torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["extreme", "uint8"])
def test_long_rows_match_reference(isa, activations, kind):
    weight = random_weight(kind, 18, 70_001)
    weight[0][:2] = weight[0].min()
    x = torch.stack([torch.ones(70_001), -torch.ones(70_001), torch.randn(70_001).sign()])
    expected = reference.int8_linear(x, quantized_weight(*weight), activations=activations)
    assert_same_bits(ops.int8_linear(x, ops.int8_pack(*weight), activations=activations), expected)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("total", [257, 258, 259, 260])
def test_paired_int16_sums_stop_at_their_bound(isa, sign, total):
    """Levels of 127 against four weights that add up to just under or over 32767 / 127."""
    w = torch.tensor([64, 64] * 8 + [65, total - 193] * 8, dtype=torch.int8)[None] * sign
    x = torch.ones(1, 32)
    x[0, 31] = 0
    expected = reference.int8_linear(x, quantized_weight(w))
    assert_same_bits(ops.int8_linear(x, ops.int8_pack(w)), expected)


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("scale", [1e-38, 1e-30, 1e-8, 1e-5, 1e30, 1e37])
def test_relative_error_does_not_depend_on_scale(isa, activations, scale):
    x, w = torch.randn(4, 96), torch.randn(40, 96) / 10
    y = ops.int8_linear(x * scale, ops.int8_pack(w), activations=activations)
    assert_same_bits(
        y, reference.int8_linear(x * scale, quantized_weight(w), activations=activations)
    )
    assert relative_error(y.double() / scale, x @ w.t()) < 0.015


@given(seeds, output_counts, input_counts, st.sampled_from([1e-42, 1e-30, 1.0, 1e37]), layouts)
def test_packing_quantizes_like_the_reference(seed, n, k, scale, layout):
    torch.manual_seed(seed)
    w = torch.randn(n, k) * scale
    w[:1] = 0
    packed = ops.int8_pack(laid_out(w, layout))
    assert torch.equal(packed, ops.int8_pack(w))
    values, scales, zero_points = ops.unpack_quantized(packed)
    expected = quantized_weight(w)
    assert_same_bits(values.long(), expected.values)
    assert_same_bits(scales, expected.scale)
    assert not zero_points.any()
    assert_same_bits(ops.unpack(packed), values * scales[:, None])


def test_uint8_weights_are_stored_as_int8():
    w = torch.tensor([[0, 255, 7]], dtype=torch.uint8)
    packed = ops.int8_pack(w, torch.tensor(0.5), torch.tensor(7, dtype=torch.uint8))
    assert [t.tolist() for t in ops.unpack_quantized(packed)] == [
        [[-128, 127, -121]],
        [0.5],
        [-121],
    ]
    assert ops.unpack(packed).tolist() == [[-3.5, 124, 0]]


@pytest.mark.parametrize("spill", [2, 6, 50_000, 2**62])
def test_long_int16_sums_match_reference(isa, spill):
    x = torch.randint(256, (2, 70_001), dtype=torch.uint8)
    weight = random_weight("int8", 3, 70_001)
    options = {"accumulate": "int16", "spill": spill}
    y = ops.int8_linear_quantized(x, 1.0, 3, ops.int8_pack(*weight), **options)
    assert_same_bits(
        y, reference.int8_linear_quantized(x, 1.0, 3, quantized_weight(*weight), **options)
    )
