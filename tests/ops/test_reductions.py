import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_bits,
    float_dtypes,
    laid_out,
    layouts,
    ops,
    random_values,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

from torch_fakelowp import reference

lengths = st.integers(0, 35) | st.sampled_from([255, 257, 300, 1030])


@given(lengths, lengths, st.integers(-2, 1), value_kinds, layouts, float_dtypes, seeds)
def test_sums_and_means(isa, rows, columns, dim, kind, layout, dtype, seed):
    torch.manual_seed(seed)
    x = laid_out(random_values(kind, rows, columns).to(dtype), layout)
    assert_same_bits(ops.sum(x, dim), reference.axis_sum(to_numpy(x), dim))
    if dtype != torch.float64:
        assert_same_bits(
            ops.mean(x, dim), torch.from_numpy(reference.mean(to_numpy(x), dim)).to(dtype)
        )


@pytest.mark.parametrize("count", [16384, 16385])
def test_a_middle_axis_on_three_threads(count):
    torch.set_num_threads(3)
    x = torch.rand(3, count, 19)
    assert_same_bits(ops.mean(x, 1), reference.mean(x.numpy(), 1))


def test_a_long_sum_keeps_its_digits():
    x = torch.full((5_000_000,), 0.1)
    assert ops.mean(x, 0) == x[0]
    assert ops.sum(x, 0).item() == pytest.approx(x[0].item() * len(x), rel=1e-10)


@given(st.integers(1, 70), st.integers(0, 40), st.integers(0, 40), seeds)
def test_zeros_at_either_end_change_no_sum(count, before, after, seed):
    torch.manual_seed(seed)
    x = random_values("wide", 3, count).double() / 3
    padded = F.pad(x, (before, after))
    assert_same_bits(ops.sum(padded, 1), ops.sum(x, 1))
    assert_same_bits(ops.sum(padded.T.contiguous(), 0).T, ops.sum(x, 1))


@given(
    st.integers(0, 5),
    lengths.filter(bool),
    st.booleans(),
    value_kinds,
    layouts,
    float_dtypes,
    seeds,
)
def test_softmax(isa, rows, columns, log, kind, layout, dtype, seed):
    torch.manual_seed(seed)
    x = laid_out(random_values(kind, rows, columns).to(dtype), layout)
    expected = reference.softmax(to_numpy(x), log)
    assert_same_bits(ops.softmax(x, log), torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_hidden_scores_change_no_weight_wherever_they_stand(hidden):
    scores, is_seen = 3 * torch.randn(4, 700), torch.rand(700) < 0.5
    masked = ops.softmax(scores.masked_fill(~is_seen, hidden))
    assert_same_bits(masked[:, is_seen], ops.softmax(scores[:, is_seen]))
    assert not masked[:, ~is_seen].any()


def test_a_vocabulary_of_unlikely_tokens_still_counts():
    logits = torch.full((200_000,), -117.0)
    logits[0] = -100
    torch.testing.assert_close(
        ops.softmax(logits, True), logits.double().log_softmax(0).float(), rtol=1e-5, atol=0
    )


flags = st.booleans()
sizes = st.integers(1, 23)


@given(
    sizes, sizes, sizes, st.integers(0, 1), flags, flags, flags, flags, value_kinds, layouts, seeds
)
def test_interpolate(
    isa, rows, columns, size, dim, cubic, corners, antialias, scaled, kind, layout, seed
):
    torch.manual_seed(seed)
    x = laid_out(random_values(kind, rows, columns), layout)
    options = dim, size, cubic, corners, antialias, (size + 0.4) / x.shape[dim] if scaled else None
    assert_same_bits(ops.interpolate(x, *options), reference.interpolate(x.numpy(), *options))


@given(sizes, sizes, st.integers(0, 5), st.integers(1, 3), flags, flags, value_kinds, seeds)
def test_average_pool(isa, rows, columns, kernel, stride, pads, counts, kind, seed):
    torch.manual_seed(seed)
    x, padding = random_values(kind, rows + kernel, columns), kernel // 2 * pads
    size = (rows + 2 * padding) // stride + 1 if kernel else columns
    options = 0, size, kernel, stride, padding, counts
    assert_same_bits(ops.average_pool(x, *options), reference.average_pool(x.numpy(), *options))


def test_grouped_matmul(isa):
    x, weights = torch.randn(9, 21), torch.randn(3, 18, 21)
    y = ops.grouped_matmul(x, weights.mT, torch.tensor([2, 2, 8], dtype=torch.int32))
    parts = [
        reference.float_linear(x[:2].numpy(), weights[0].numpy()),
        reference.float_linear(x[2:8].numpy(), weights[2].numpy()),
    ]
    assert_same_bits(y, np.concatenate([*parts, np.zeros((1, 18), np.float32)]))
    with pytest.raises(RuntimeError, match="group 1 ends at row 10, expected a row from 2 to 9"):
        ops.grouped_matmul(x, weights.mT, torch.tensor([2, 10, 10]))


def test_float_conv(isa):
    x, weight, bias = torch.randn(2, 6, 9, 8), torch.randn(10, 3, 3, 2), torch.randn(10)
    window = reference.Window((3, 2), (2, 1), (1, 0), (1, 2))
    rows = weight.movedim(1, -1).flatten(1).numpy()
    expected = reference.conv(
        x.numpy(), lambda p: reference.float_linear(p, rows, bias.numpy()), window, 2
    )
    assert_same_bits(ops.float_conv(x, weight, bias, (2, 1), (1, 0), (1, 2), 2), expected)
