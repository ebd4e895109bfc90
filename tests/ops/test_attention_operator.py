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

from torch_fakelowp import reference

lengths = st.integers(0, 20) | st.sampled_from([33, 130])
sizes = st.sampled_from([1, 7, 16, 24, 64])


def random_mask(kind, batch, heads, queries, keys):
    if kind == "padding":
        return torch.arange(keys) >= torch.randint(keys + 1, (batch, 1, 1, 1))
    hidden = torch.rand(heads, queries, keys) < 0.3
    if kind == "bias":
        return torch.randn(heads, queries, keys).masked_fill(hidden, torch.finfo().min)
    return ~hidden if kind == "scattered" else None


@settings(max_examples=50)
@given(
    seed=seeds,
    shape=st.tuples(st.integers(1, 2), st.integers(1, 3), lengths, lengths, sizes, sizes),
    kind=value_kinds,
    dtype=float_dtypes,
    mask=st.sampled_from([None, "padding", "scattered", "bias"]),
    reach=st.sampled_from([{}, {"causal": True}, {"causal": True, "window": 5}]),
    order=st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)]),
)
def test_it_gives_the_references_bits(isa, seed, shape, kind, dtype, mask, reach, order):
    torch.manual_seed(seed)
    batch, sharers, queries, keys, size, width = shape
    shapes = [(2 * sharers, queries, size), (2, keys, size), (2, keys, width)]
    operands = [random_values(kind, batch, *shape).to(dtype) for shape in shapes]
    operands = [operand.permute(order).contiguous().permute(order) for operand in operands]
    mask = random_mask(mask, batch, 2 * sharers, queries, keys)
    expected = reference.attention(*map(to_numpy, operands), mask, **reach)
    assert_same_bits(ops.attention(*operands, mask, **reach), torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("mask", [None, "scattered", "bias"])
@pytest.mark.parametrize("window", [None, 0, 7])
def test_values_and_gradients_are_close_to_torchs(mask, window):
    operands = [
        torch.randn(2, *shape, 16, requires_grad=True) for shape in ((6, 9), (2, 40), (2, 40))
    ]
    mask = random_mask(mask, 2, 6, 9, 40)
    y = ops.attention(*operands, mask, causal=window is not None, window=window or 0)
    distance = torch.arange(31, 40)[:, None] - torch.arange(40)
    bias = torch.zeros(9, 40) if mask is None else mask if mask.is_floating_point() else mask.log()
    if window is not None:
        bias = bias.masked_fill((distance < 0) | (distance >= (window or 40)), -torch.inf)
    expected = F.scaled_dot_product_attention(*operands, bias, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), operands) for out in (y, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_padding_and_other_queries_change_no_bit(isa, threads):
    query, key, value = torch.randn(3, 1, 2, 300, 24)
    expected = ops.attention(query, key, value, causal=True)
    torch.set_num_threads(threads)
    for end in (1, 17, 300):
        alone = ops.attention(query[:, :, end - 1 : end], key[:, :, :end], value[:, :, :end])
        assert_same_bits(alone, expected[:, end - 1 : end])
    padded = [F.pad(operand, (0, 0, 21, 5), value=torch.nan) for operand in (query, key, value)]
    mask = F.pad(torch.ones(300, dtype=torch.bool), (21, 5))
    assert_same_bits(ops.attention(*padded, mask, causal=True)[:, 21:-5], expected)


def test_a_query_that_sees_no_key_gives_zeros():
    x = torch.randn(1, 1, 3, 8)
    assert_same_bits(ops.attention(x, x, x, torch.tensor(False)), torch.zeros(1, 3, 1, 8))


def test_bad_input_names_its_cause():
    x = torch.ones(1, 4, 3, 8)
    assert "query has shape [4, 3, 8]" in error_of(ops.attention, x[0], x, x)
    assert "a whole number of query heads" in error_of(ops.attention, x, x[:, :3], x[:, :3])
    assert "value has shape" in error_of(ops.attention, x, x, x[:, :, :2])
    assert "does not broadcast to [1, 4, 3, 3]" in error_of(ops.attention, x, x, x, x)
    assert "mask is int64" in error_of(ops.attention, x, x, x, torch.ones(3).long())
    assert "together with causal=True" in error_of(ops.attention, x, x, x, window=2)
