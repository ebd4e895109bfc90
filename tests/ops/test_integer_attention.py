import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_bits,
    error_of,
    float_dtypes,
    ops,
    random_values,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from test_attention_operator import lengths, random_mask

from torch_fakelowp import reference

sizes = st.sampled_from([1, 7, 16, 24, 64, 80])
kinds = st.sampled_from(["keys", "values"])


def quantized(key, value):
    return ops.quantize_heads(key, "keys"), ops.quantize_heads(value, "values")


def error_against_float64(query, key, value, bias=None):
    operands = (x if x is None else x.double() for x in (query, key, value, bias))
    exact = F.scaled_dot_product_attention(*operands)
    y = ops.integer_attention(query, key, value, bias).transpose(1, 2)
    return float((y - exact).norm() / exact.norm())


@settings(max_examples=50)
@given(
    seed=seeds,
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), lengths, lengths, sizes, sizes),
    kind=value_kinds,
    dtype=float_dtypes,
    mask=st.sampled_from([None, "padding", "scattered", "bias"]),
    options=st.sampled_from([{}, {"causal": True}, {"causal": True, "window": 5}, {"softcap": 2}]),
    order=st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)]),
)
def test_it_gives_the_references_bits(isa, seed, shape, kind, dtype, mask, options, order):
    torch.manual_seed(seed)
    batch, sharers, queries, keys, size, width = shape
    shapes = [(2 * sharers, queries, size), (2, keys, size), (2, keys, width)]
    operands = [random_values(kind, batch, *shape).to(dtype) for shape in shapes]
    query, *rest = [operand.permute(order).contiguous().permute(order) for operand in operands]
    mask = random_mask(mask, batch, 2 * sharers, queries, keys)
    expected = reference.integer_attention(*map(to_numpy, operands), mask, **options)
    for given_rows in (rest, quantized(*rest)):
        y = ops.integer_attention(query, *given_rows, mask, **options)
        assert_same_bits(y, torch.from_numpy(expected).to(dtype))


@settings(max_examples=50)
@given(seed=seeds, size=sizes, values=value_kinds, dtype=float_dtypes, kind=kinds)
def test_rows_are_the_references_and_survive_a_trip_through_floats(
    isa, seed, size, values, dtype, kind
):
    torch.manual_seed(seed)
    x = random_values(values, 1, 2, 19, size).to(dtype)
    # These rows' lengths are powers of two but for rounding, or lie at float32's ends.
    x[0, 0, :8] = F.normalize(torch.randn(8, size)) * 2.0 ** torch.arange(-4, 4)[:, None]
    x[0, 1, :2, 0] = torch.tensor([32767.4, -32767.5])
    x[0, 0, 8:12] = torch.rand(4, size) * torch.tensor([[0], [1e-42], [1e-36], [1e38]])
    rows = ops.quantize_heads(x, kind)
    assert np.array_equal(rows, reference.quantize_heads(to_numpy(x), kind))
    floats = ops.dequantize_heads(rows, kind, size)
    assert_same_bits(floats, torch.from_numpy(reference.dequantize_heads(rows, kind, size)))
    again = ops.dequantize_heads(ops.quantize_heads(floats.to(dtype), kind), kind, size)
    is_finite = floats.to(dtype).isfinite().all(-1)
    assert_same_bits(again[is_finite], floats[is_finite])


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("mask", [None, "scattered", "bias"])
def test_values_and_gradients_are_close_to_the_formulas(mask, softcap):
    operands = [
        torch.randn(2, *shape, 16, requires_grad=True) for shape in ((6, 9), (2, 40), (2, 40))
    ]
    mask = random_mask(mask, 2, 6, 9, 40)
    y = ops.integer_attention(*operands, mask, softcap=softcap)
    key, value = (x.repeat_interleave(3, 1) for x in operands[1:])
    scores = operands[0] @ key.mT / 4
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    bias = 0 if mask is None else mask if mask.is_floating_point() else mask.log()
    expected = ((scores + bias).softmax(-1) @ value).transpose(1, 2)
    assert (y - expected).norm() < 0.007 * expected.norm()
    gradients = (torch.autograd.grad(out, operands, expected.detach()) for out in (y, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_padding_a_cache_and_threads_change_no_bit(isa, threads):
    query, key, value = torch.randn(3, 1, 1, 1300, 24)
    expected = ops.integer_attention(query, key, value, causal=True)
    torch.set_num_threads(threads)
    cache = quantized(key, value)
    for start, end in ((0, 1), (16, 17), (510, 515), (1299, 1300), (1280, 1300)):
        past = (x[:, :, :end] for x in cache)
        step = ops.integer_attention(query[:, :, start:end], *past, causal=True)
        assert_same_bits(step, expected[:, start:end])
    padded = [F.pad(operand, (0, 0, 21, 5), value=torch.nan) for operand in (query, key, value)]
    mask = F.pad(torch.ones(1300, dtype=torch.bool), (21, 5))
    assert_same_bits(ops.integer_attention(*padded, mask, causal=True)[:, 21:-5], expected)


@pytest.mark.parametrize("keys", [13, 17, 33, 255, 256, 257, 513])
@pytest.mark.parametrize("window", [0, 40])
def test_values_of_any_size_give_the_references_bits_in_whole_panels(isa, keys, window):
    query, key, value = torch.randn(3, 1, keys, 2, 48).transpose(2, 3)
    value *= torch.tensor([1, 0, 1e-42, 1e-30, 1e30])[torch.randint(5, (keys, 1))]
    value[:, :, 5], value[:, :, -1, 47] = torch.nan, torch.inf
    mask, options = value.isfinite().all(-1)[:, :, None], {"causal": True, "window": window}
    expected = torch.from_numpy(reference.integer_attention(query, key, value, mask, **options))
    assert expected.isfinite().all()
    for rows in ((key, value), quantized(key, value)):
        assert_same_bits(ops.integer_attention(query, *rows, mask, **options), expected)


@pytest.mark.parametrize("keys", [1, 13, 17, 33, 129])
@pytest.mark.parametrize(("queries", "size"), [(20, 32), (20, 96), (5, 96), (11, 34), (12, 3)])
def test_keys_of_any_size_give_the_references_bits(isa, keys, queries, size):
    query, (key, value) = torch.randn(1, 2, queries, size), torch.randn(2, 1, 2, keys, size)
    key[:, 0] = F.normalize(key[:, 0], dim=-1)  # whose scales only rounding decides
    key *= torch.tensor([1, 1, 0, 1e-42, 1e-30, 2.0**80])[torch.randint(6, (keys, 1))]
    key[:, :, 5::11, 0], key[:, :, 7::11, -1] = torch.nan, torch.inf
    mask, options = key.isfinite().all(-1)[:, :, None], {"softcap": 3}
    expected = torch.from_numpy(reference.integer_attention(query, key, value, mask, **options))
    assert expected.isfinite().all()
    for rows in ((key, value), quantized(key, value)):
        assert_same_bits(ops.integer_attention(query, *rows, mask, **options), expected)


def test_the_longest_rows_overflow_nothing_and_are_the_references(isa):
    # Each is a multiple of one vector, whose length is all but a power of two.
    x = F.normalize(torch.ones(256) + torch.rand(256) / 4, dim=0)
    x = (x * (1 + torch.linspace(-1e-3, 1e-3, 61))[:, None])[None, None]
    value = torch.randn(1, 1, 61, 4)
    y = ops.integer_attention(x, x, value, scale=500.0)
    assert_same_bits(y, torch.from_numpy(reference.integer_attention(x, x, value, scale=500.0)))
    assert (y - ops.attention(x, x, value, scale=500.0)).abs().max() < 0.01


def test_keys_with_a_huge_constant_part():
    query, key, value = torch.randn(3, 1, 2, 200, 64)
    key[..., :3] += torch.tensor([300, -200, 100])
    assert error_against_float64(query, key, value) < 0.01


def test_an_attention_sink():
    query, key, value = torch.randn(3, 1, 2, 2000, 64)
    value[:, :, 0] /= 20
    bias = torch.zeros(1, 2000)
    bias[0, 0] = 11  # which gives the first key about 95% of the weight
    assert error_against_float64(query[:, :, :20], key, value, bias) < 0.01


def test_one_huge_value_spoils_only_what_it_outweighs():
    query, key, value = torch.randn(3, 1, 2, 100, 64)
    value[:, :, 50] *= 1e6
    for bias in (0, -14, -torch.inf):
        mask = torch.zeros(1, 100).index_fill(1, torch.tensor(50), bias)
        assert error_against_float64(query, key, value, mask) < 0.01


def test_a_query_that_sees_no_key_gives_zeros():
    x, mask = torch.randn(1, 1, 3, 8), torch.tensor([[True], [False], [True]])
    assert_same_bits(ops.integer_attention(x, x, x, mask)[:, 1], torch.zeros(1, 1, 8))
    assert_same_bits(ops.integer_attention(x, x[:, :, :0], x[:, :, :0]), torch.zeros(1, 3, 1, 8))


@pytest.mark.parametrize(("threads", "queries"), [(1, 1), (3, 1), (1, 13)])
def test_100_000_keys_overflow_nothing(threads, queries):
    torch.set_num_threads(threads)
    query, (key, value) = torch.randn(1, 1, queries, 16), torch.randn(2, 1, 1, 100_000, 16)
    assert error_against_float64(query, key, value + 1) < 0.01
    # Every weight and every value then has the largest code.
    y = ops.integer_attention(0 * query, key, torch.ones_like(value))
    torch.testing.assert_close(y, torch.ones_like(y), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("size", [8, 16, 32])
def test_nan_and_infinity_show_wherever_they_are_seen(isa, size, operand, bad):
    operands = torch.randn(3, 1, 1, 40, size)
    operands[operand, 0, 0, 30, 3] = bad
    is_nan = ops.integer_attention(*operands, causal=True)[0, :, 0].isnan().all(1)
    assert is_nan.nonzero().flatten().tolist() == list(range(30, 40 if operand else 31))


def test_bad_input_names_its_cause():
    x = torch.ones(1, 4, 3, 8)
    keys, values = quantized(x, x)
    assert "key has shape" in error_of(ops.integer_attention, x, values, values)
    assert "rows from quantize_heads" in error_of(ops.integer_attention, x, keys, values[..., :4])
    assert "key is uint8" in error_of(ops.attention, x, keys, values)
    assert "softcap is 0" in error_of(ops.integer_attention, x, x, x, softcap=0)
    assert "kind is" in error_of(ops.quantize_heads, x, "queries")
    assert "1 to 65536" in error_of(ops.quantize_heads, torch.ones(1, 1, 1, 70_000), "keys")
    assert "of 9 features have 24" in error_of(ops.dequantize_heads, keys, "keys", 9)
    assert "no gradient" in error_of(ops.integer_attention, x.requires_grad_(), keys, values)
