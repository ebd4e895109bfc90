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
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp import reference

ROTATED = flp.Int8Config(rotate=True)


def product(x, w):
    return ops.rotated_int8_linear(x, ops.rotated_int8_pack(w))


def check_against_reference(x, w):
    plain = reference.quantize_rotated_weight(w)
    assert_same_bits(product(x, w), reference.rotated_int8_linear(x, plain))


@given(
    seed=seeds,
    shape=st.tuples(row_counts, input_counts | st.sampled_from([96, 224, 576]), output_counts),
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
    packed, plain = ops.rotated_int8_pack(w), reference.quantize_rotated_weight(to_numpy(w))
    assert_same_bits(ops.unpack(packed), reference.unrotate(plain))
    expected = reference.rotated_int8_linear(to_numpy(x), plain, bias, relu=relu)
    y = ops.rotated_int8_linear(x, packed, bias, relu=relu)
    assert_same_bits(y, torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize(("k", "n"), [(64, 16), (96, 47), (160, 33), (1088, 80)])
def test_every_height_of_tile_gives_the_references_bits(isa, k, n):
    x, w = torch.randn(70, k), torch.randn(n, k)
    expected = reference.rotated_int8_linear(x, reference.quantize_rotated_weight(w))
    packed = ops.rotated_int8_pack(w)
    for rows in range(1, len(x) + 1):
        assert_same_bits(ops.rotated_int8_linear(x[:rows], packed), expected[:rows])


def rotating_into(levels, w):
    """Rows that the weight's rotation turns into multiples of ``levels``."""
    factors = torch.from_numpy(reference.quantize_rotated_weight(w).factors)
    hadamard = torch.ones(1, 1)
    while len(hadamard) < 128:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    return (levels.float().unflatten(1, (-1, 128)) @ hadamard).flatten(1) / factors


@pytest.mark.parametrize("weights", ["bell-shaped", "flat"])
def test_rows_that_would_overflow_16_bit_sums_are_exact(isa, weights):
    w = torch.randn(40, 256) if weights == "bell-shaped" else torch.eye(256)[:40] + 1e-3
    values = torch.from_numpy(reference.quantize_rotated_weight(w).integers.values)
    signs = torch.randn(20, 256).sign()
    levels = torch.cat([values, -values, values.sign(), signs, torch.ones(1, 256), -signs.relu()])
    for size in (1, 0.75, 0.5, 0.45, 0.3):  # across both limits
        scaled = size * levels / levels.abs().amax(1, keepdim=True)
        scaled[:, :2] = torch.tensor([1, -1])
        check_against_reference(rotating_into(scaled, w), w)


def test_sums_past_32_bits_are_exact(isa):
    w = torch.randn(1, 2**21).sign()
    x = torch.cat([w, -w, torch.randn_like(w)])
    plain = reference.quantize_rotated_weight(w)
    rows = reference.quantize_rotated_rows(x, plain.factors)
    assert (
        reference.int8_matmul(rows.values, plain.integers, x_zero_point=rows.zero_point).max()
        > 2**30
    )
    assert_same_bits(product(x, w), reference.rotated_int8_linear(x, plain))


@pytest.mark.parametrize(
    ("x_size", "w_size"), [(1e-30, 1), (5e37, 1e-3), (1, 1e-30), (1e-36, 1e36), (1e-40, 1e20)]
)
def test_any_magnitude_keeps_its_accuracy(isa, x_size, w_size):
    x, w = torch.randn(8, 200) * x_size, torch.randn(32, 200) * w_size
    check_against_reference(x, w)
    assert relative_error(product(x, w), x.double() @ w.double().t()) < 0.015


def awkward_weights():
    w = torch.randn(64, 100)
    yield "one output", w[:1]
    yield "one input", w[:, :1]
    yield "a constant column", w.index_fill(1, torch.tensor([3]), 1)
    yield "a zero column", w.index_fill(1, torch.tensor([3]), 0)
    yield "equal rows", w[:1].expand(64, 100)
    yield "all ones", torch.ones(64, 100)
    yield "identity", torch.eye(100)


@pytest.mark.parametrize("name", [name for name, _ in awkward_weights()])
def test_awkward_weights_are_accurate(name):
    w = dict(awkward_weights())[name]
    x = torch.randn(200, w.shape[1])
    assert relative_error(product(x, w), x @ w.t()) < 0.02
    assert relative_error(ops.unpack(ops.rotated_int8_pack(w)), w) < 0.02


def test_zeros_stay_zeros(isa):
    bias, packed = torch.randn(5), ops.rotated_int8_pack(torch.randn(5, 9))
    assert torch.equal(ops.rotated_int8_linear(torch.zeros(9), packed, bias), bias)
    assert not product(torch.randn(3, 9), torch.zeros(5, 9)).any()


def test_it_is_not_troubled_by_a_large_input():
    x, w = torch.randn(64, 512), torch.randn(64, 512)
    x[:, 7] *= 60
    by_row = ops.int8_linear(x, ops.int8_pack(w), activations="row")
    assert 2 * relative_error(product(x, w), x @ w.t()) < relative_error(by_row, x @ w.t())


def test_the_input_gets_the_gradient_of_the_unpacked_weight():
    layer, x = flp.convert(nn.Linear(70, 9), ROTATED), torch.randn(4, 70, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.to_float().weight.sum(0).expand(4, 70))


def test_bad_input_names_its_cause():
    w = torch.ones(3, 8)
    packed = ops.rotated_int8_pack(w)
    assert "from rotated_int8_pack, expected" in error_of(ops.int8_linear, w, packed)
    assert "from rotated_int8_pack, expected" in error_of(ops.unpack_quantized, packed)
    assert "from int8_pack, expected" in error_of(ops.rotated_int8_linear, w, ops.int8_pack(w))
    assert "weight is int8" in error_of(ops.rotated_int8_pack, w.to(torch.int8))
    w[1, 5] = torch.inf
    assert "NaN or inf in column 5" in error_of(ops.rotated_int8_pack, w)
    for options in (
        {"activations": "group"},
        {"accumulate": "int16"},
        {"outlier_bits": 4},
        {"spill": 4},
    ):
        assert "with rotate=True" in error_of(flp.Int8Config, rotate=True, **options)


def test_a_checkpoint_of_the_other_kind_is_refused():
    rotated, plain = (
        flp.convert(nn.Linear(8, 8), config) for config in (ROTATED, flp.Int8Config("group"))
    )
    assert '"rotate":true' in error_of(plain.load_state_dict, rotated.state_dict())
    assert "rotate" not in bytes(plain.options).decode()


@torch.no_grad()
def test_writing_some_rows_leaves_the_others_as_they_were():
    layer = flp.convert(nn.Linear(256, 256), ROTATED)
    layer.weight.copy_(w := torch.randn(256, 256))
    for row in range(60):
        layer.weight[row] = 0
    assert relative_error(layer.to_float().weight[60:], w[60:]) < 0.009


@pytest.mark.parametrize("huge_rows", [1, 128])
def test_huge_rows_do_not_spoil_the_balance_of_the_others(huge_rows):
    x, w = torch.randn(32, 256), torch.randn(256, 256)
    w[:huge_rows, 128:] = 0
    w[:huge_rows] *= 1e4
    assert relative_error(product(x, w)[:, 128:], x @ w[128:].t()) < 0.015


def test_layers_can_share_the_factors_of_their_stacked_weights():
    x, stacked = torch.randn(5, 70), torch.randn(40, 70) * torch.rand(70)
    factors = ops.rotated_int8_factors(stacked)
    parts = [
        ops.rotated_int8_linear(x, ops.rotated_int8_pack(w, factors)) for w in stacked.chunk(2)
    ]
    assert_same_bits(torch.cat(parts, 1), product(x, stacked))
    assert "expected 96 float32 values" in error_of(ops.rotated_int8_pack, stacked, factors[:70])
    assert "never gives" in error_of(ops.rotated_int8_pack, stacked, factors * 0)
