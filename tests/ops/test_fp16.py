import itertools

import numpy as np
import pytest
import torch
from helpers import (
    DATA,
    assert_same_bits,
    float_dtypes,
    input_counts,
    laid_out,
    layouts,
    ops,
    output_counts,
    random_values,
    row_counts,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

from torch_fakelowp import reference

GOLDEN = np.load(DATA / "fp16_fc_golden.npz")
CASES = sorted({key.split("/")[0] for key in GOLDEN})


def golden_variants(case):
    for bits, tmp, first, clamp in itertools.product((16, 32), (0, 1), (0, 1), (0, 1)):
        options = {"accumulate": f"fp{bits}", "chunk": 128 * tmp, "bias_first": bool(first)}
        y = GOLDEN[f"{case}/y/acc{bits}_tmp{tmp}_first{first}_clamp{clamp}"]
        yield options, bool(clamp), y.astype(np.float32)


@pytest.mark.parametrize("case", CASES)
def test_matches_caffe2(isa, case):
    x, w, bias = (torch.from_numpy(GOLDEN[f"{case}/{name}"]) for name in "xwb")
    for options, clamp, y in golden_variants(case):
        assert_same_bits(ops.fp16_linear(x, ops.fp16_pack(w, clamp=clamp), bias, **options), y)
        assert_same_bits(ops.fp16_fc(x, w, bias, clamp=clamp, **options), y)


@pytest.mark.parametrize("case", CASES)
def test_reference_matches_caffe2(case):
    x, w, bias = (GOLDEN[f"{case}/{name}"] for name in "xwb")
    for options, clamp, y in golden_variants(case):
        assert_same_bits(reference.fp16_linear(x, w, bias, clamp=clamp, **options), y)


options = st.fixed_dictionaries(
    {
        "accumulate": st.sampled_from(["fp16", "fp16", "fp32"]),
        "chunk": st.sampled_from([0, 0, 1, 7, 128, 256, 300, 2**62]),
        "bias_first": st.booleans(),
        "relu": st.booleans(),
    }
)


@given(
    seed=seeds,
    shape=st.tuples(row_counts, input_counts, output_counts),
    kinds=st.tuples(value_kinds, value_kinds),
    layout=layouts,
    dtype=float_dtypes,
    options=options,
    clamp=st.booleans(),
    with_bias=st.booleans(),
)
def test_matches_reference(isa, seed, shape, kinds, layout, dtype, options, clamp, with_bias):
    torch.manual_seed(seed)
    m, k, n = shape
    x = laid_out(random_values(kinds[0], m, k).to(dtype), layout)
    w = laid_out(random_values(kinds[1], n, k), layout)
    bias = random_values(kinds[0], n) if with_bias else None
    expected = reference.fp16_linear(to_numpy(x), w, to_numpy(bias), clamp=clamp, **options)
    y = ops.fp16_linear(x, ops.fp16_pack(w, clamp=clamp), bias, **options)
    assert_same_bits(y, torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("exponent", [-15, -14, 0])
def test_every_product_of_significands_rounds_right(isa, exponent):
    significands = 1 + torch.arange(1024.0)[:, None] / 1024
    x, w = significands * 2.0**-7, -significands * 2.0 ** (exponent + 7)
    y = ops.fp16_linear(x, ops.fp16_pack(w), chunk=0)
    assert_same_bits(y, reference.fp16_linear(x, w, chunk=0))


@pytest.mark.parametrize("chunk", [0, 128])
def test_sums_next_to_powers_of_two_round_right(isa, chunk):
    small = (1 + torch.arange(1024.0) / 1024) * torch.exp2(-torch.arange(15.0))[:, None]
    second = torch.cat([small.flatten(), -small.flatten()])
    x = torch.stack([torch.ones_like(second), second], dim=1)
    firsts = torch.tensor([2, 2 - 2**-10, 2 + 2**-9, 1.5, 2**-14, 2**-13, 16])
    w = torch.stack([firsts, torch.ones_like(firsts)], dim=1)
    y = ops.fp16_linear(x, ops.fp16_pack(w), chunk=chunk)
    assert_same_bits(y, reference.fp16_linear(x, w, chunk=chunk))


@pytest.mark.parametrize("chunk", [0, 128, 700])
def test_a_sum_that_overflows_late_is_infinite(isa, chunk):
    x = torch.full((8, 1400), 11.0)
    w = torch.cat([torch.full((3, 700), 10.0), torch.full((3, 700), -10.0)], dim=1)
    y = ops.fp16_linear(x, ops.fp16_pack(w), chunk=chunk)
    assert_same_bits(y, reference.fp16_linear(x, w, chunk=chunk))
    assert not y.isfinite().any()


def test_a_single_fp16_sum_stalls_at_2048(isa):
    ones = torch.ones(1, 4096)
    assert ops.fp16_linear(ones, ops.fp16_pack(ones), chunk=0).item() == 2048
    assert ops.fp16_linear(ones, ops.fp16_pack(ones), chunk=128).item() == 4096


def test_every_half_survives_packing():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(64, -1)
    assert_same_bits(ops.unpack(ops.fp16_pack(halves, clamp=False)), halves.float())


@pytest.mark.parametrize("bits", [0x7F800001, 0xFF800001, 0x7FC00000, 0xFFC00000])
def test_clamp_takes_every_nan_to_the_largest_value(isa, bits):
    x, w = np.array([[bits]], np.uint32).view(np.float32), np.ones((1, 1), np.float32)
    assert reference.fp16_linear(x, w, None).item() == 65504
    assert ops.fp16_linear(torch.from_numpy(x), ops.fp16_pack(torch.from_numpy(w))).item() == 65504
