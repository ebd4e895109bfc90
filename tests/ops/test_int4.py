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
    random_values,
    relative_error,
    row_counts,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_fakelowp as flp
from torch_fakelowp import reference


def check_against_reference(x, w):
    expected = reference.int4_linear(x, reference.quantize_int4_weight(w))
    assert_same_bits(ops.int4_linear(x, ops.int4_pack(w)), expected)


def correlated_rows(rows, inputs):
    mixing = torch.randn(inputs // 8, inputs, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, inputs // 8) @ mixing + 0.3 * torch.randn(rows, inputs)


def error_on(x, w, packed):
    return relative_error(x @ ops.unpack(packed).t(), x @ w.t())


@settings(max_examples=40)
@given(
    seed=seeds,
    shape=st.tuples(row_counts | st.just(1), input_counts, output_counts),
    kinds=st.tuples(value_kinds, st.sampled_from(["normal", "positive", "wide", "tiny"])),
    layout=layouts,
    dtype=float_dtypes,
    relu=st.booleans(),
)
def test_it_gives_the_references_bits(isa, seed, shape, kinds, layout, dtype, relu):
    torch.manual_seed(seed)
    m, k, n = shape
    x = laid_out(random_values(kinds[0], m, k).to(dtype), layout)
    w, bias = laid_out(random_values(kinds[1], n, k).to(dtype), layout), torch.randn(n)
    packed, plain = ops.int4_pack(w), reference.quantize_int4_weight(to_numpy(w))
    assert_same_bits(ops.unpack(packed), reference.unrotate(plain))
    expected = reference.int4_linear(to_numpy(x), plain, bias, relu=relu)
    assert_same_bits(
        ops.int4_linear(x, packed, bias, relu=relu), torch.from_numpy(expected).to(dtype)
    )


def test_the_largest_values_and_levels_do_not_saturate(isa):
    hadamard, factors = torch.ones(1, 1), torch.ones(128)
    while len(hadamard) < 128:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    values = torch.tensor([-64.0, 64, 64, 3])[torch.randint(4, (20, 128))]
    w = values @ hadamard
    plain, packed = reference.quantize_int4_weight(w, factors.numpy()), ops.int4_pack(w, factors)
    assert (plain.integers.values == values.numpy()).all()
    for x in (w, -w, w[:1], -w[:1], values.abs()[:1] @ hadamard):
        assert_same_bits(ops.int4_linear(x, packed), reference.int4_linear(x, plain))


def test_sums_past_32_bits_are_exact(isa):
    w = torch.randn(1, 2**20)
    check_against_reference(torch.cat([w, -w]), w)
    check_against_reference(w, w)


@pytest.mark.parametrize(("x_size", "w_size"), [(1, 1), (1, 1e-30), (1e-36, 1e36), (5e37, 1e-3)])
def test_any_magnitude_keeps_its_accuracy(x_size, w_size):
    x, w = torch.randn(8, 256) * x_size, torch.randn(64, 256) * w_size
    check_against_reference(x, w)
    for moments in (None, torch.eye(256) * x_size):
        y = ops.int4_linear(x, ops.int4_pack(w, None, moments))
        assert relative_error(y, x.double() @ w.double().t()) < 0.11


def test_a_weight_takes_half_a_byte_and_a_zero_row_stays_zero():
    w = torch.randn(512, 1024).index_fill(0, torch.tensor([3]), 0)
    for packed in (ops.int4_pack(w), ops.int4_pack(w, None, torch.eye(1024))):
        assert packed.numel() / w.numel() < 0.525
        assert flp.describe(packed, verify=True).kind == "int4"
        assert not ops.unpack(packed)[3].any()


def test_unpacked_values_are_packed_as_they_were():
    x, w = correlated_rows(500, 256), torch.randn(64, 256)
    factors = ops.rotated_int8_factors(w)
    once = ops.unpack(ops.int4_pack(w, factors, x.t() @ x))
    assert relative_error(ops.unpack(ops.int4_pack(once, factors)), once) < 1e-6


@pytest.mark.parametrize("inputs", [24, 100, 288])
def test_compensation_follows_the_reference_and_lowers_the_error(inputs):
    x, w = correlated_rows(2000, inputs), torch.randn(70, inputs)
    moments = x.t() @ x
    packed = ops.int4_pack(w, None, moments)
    expected = torch.from_numpy(
        reference.unrotate(reference.quantize_int4_weight(w, None, moments))
    )
    assert ((ops.unpack(packed) - expected).abs().amax(1) < 1e-4).float().mean() > 0.9
    unseen = correlated_rows(500, inputs)
    assert error_on(unseen, w, packed) < 0.5 * error_on(unseen, w, ops.int4_pack(w))


def test_compensation_gives_the_same_bytes_on_any_set_and_threads(isa):
    x, w = correlated_rows(300, 200), torch.randn(600, 200)
    moments = x.t() @ x
    torch.set_num_threads(3)
    packed = ops.int4_pack(w, None, laid_out(moments, "stepped"))
    torch.set_num_threads(1)
    ops._use_isa(flp.available_isas()[-1])
    assert torch.equal(packed, ops.int4_pack(w, None, moments))


@pytest.mark.parametrize("case", ["no data", "one row", "dead inputs", "one huge input"])
def test_poor_moments_do_little_harm(case):
    x, w = torch.randn(400, 128), torch.randn(64, 128)
    seen = {
        "no data": x * 0,
        "one row": x[:1],
        "dead inputs": x * (torch.arange(128) % 4 > 0),
        "one huge input": x.index_fill(1, torch.tensor([5]), 1e15),
    }[case]
    assert error_on(x, w, ops.int4_pack(w, None, seen.t() @ seen)) < 0.14


def test_bad_input_names_its_cause():
    w = torch.ones(3, 8)
    assert "from int4_pack, expected" in error_of(ops.rotated_int8_linear, w, ops.int4_pack(w))
    assert "from rotated_int8_pack, expected" in error_of(
        ops.int4_linear, w, ops.rotated_int8_pack(w)
    )
    assert "expected [8, 8]" in error_of(ops.int4_pack, w, None, torch.eye(7))
    identity = torch.eye(8)
    for moments in (
        -identity,
        identity * torch.nan,
        9 - 8 * identity,
        identity.where(identity > 0, torch.inf),
    ):
        assert "not x.T @ x" in error_of(ops.int4_pack, w, None, moments)
    assert "NaN or inf in column 0" in error_of(ops.int4_pack, w * torch.inf)


def test_a_header_with_several_taps_is_refused():
    packed = ops.int4_pack(torch.randn(4, 64))
    packed.view(-1)[40] = 1
    assert "invalid taps" in error_of(ops.unpack, packed)
