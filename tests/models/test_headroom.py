"""Headroom covers the sums on the way to a result."""

import pytest
import torch
from helpers import seeds
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.analysis.partial_sums import largest_sum
from torch_fakelowp.layers.experts import ExpertsLinear
from torch_fakelowp.schemes.base import Fp16Sums


@given(
    st.integers(1, 150),
    st.sampled_from([1, 4, 16]),
    st.sampled_from([0, 16, 48]),
    st.booleans(),
    seeds,
)
def test_against_every_sum(depth, step, run, bias_first, seed):
    torch.manual_seed(seed)
    a, b, bias = torch.randn(5, depth), torch.randn(depth, 7), 5 * torch.randn(7)
    terms = a[:, None] * b.T
    total, seen = bias[:, None] * bias_first, [terms] * (step == 1)
    for part in terms.split(run or depth, 2):
        sums = part.cumsum(2) + (0 if run else total)
        total = total + part.sum(2, keepdim=True)
        seen += [sums[..., step - 1 :: step], sums[..., -1:], total]
    expected = torch.cat(seen, 2).abs().max().item()
    actual = largest_sum(a, b, bias, Fp16Sums(step, run, True, bias_first), 0)
    assert actual == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["linear", "conv", "experts"])
@pytest.mark.parametrize(
    ("config", "largest"),
    [
        (flp.Fp16Config(), 320_000),
        (flp.Fp16Config(accumulate="fp32"), 100),
        (flp.TensorCoreConfig(accumulate="fp16"), 320_000),
        (flp.TensorCoreConfig(accumulate="fp16", promote=16), 160_000),
    ],
)
def test_a_sum_that_overflows_and_would_come_back(kind, config, largest):
    row = torch.tensor([100.0, -100.0]).repeat_interleave(32)
    if kind == "linear":
        layer, args = nn.Linear(64, 1, bias=False), [torch.full((1, 64), 100.0)]
        layer.weight.data = row[None]
    elif kind == "conv":
        layer = nn.Conv2d(32, 2, 2, dilation=2, groups=2, bias=False)
        layer.weight.data = row.view(1, 2, 2, 16).movedim(3, 1).repeat(2, 1, 1, 1)
        args = [torch.full((1, 32, 3, 3), 100.0)]
    else:
        layer = ExpertsLinear(nn.Parameter(torch.stack([row[None] * 9, row[None]])), None)
        args = [torch.full((1, 64), 100.0), torch.tensor([[1]])]
    [report] = flp.compare(layer, flp.convert(layer, config, kinds="all"), *args).layers
    assert report.headroom == pytest.approx(65504 / largest)
    assert (report.relative_error > 1) == (largest > 65504)
