"""Rotated int8 weights whose common row is kept apart."""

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

import torch_fakelowp as flp
from torch_fakelowp import reference
from torch_fakelowp.native.description import factors_of


def head(outputs=300, inputs=256):
    """A weight and inputs like Pythia's, which all lie near one large row."""
    common = torch.randn(inputs)
    return 4 * common + torch.randn(outputs, inputs), 10 * common + torch.randn(20, inputs)


def pack(w, *arguments, **options):
    return ops.rotated_int8_pack(w, *arguments, center=True, **options)


def repack(w, old):
    return pack(w, factors_of(old), previous=old)


def check_against_reference(x, w, bias=None, relu=False):
    packed, expected = pack(w), reference.quantize_centered_weight(to_numpy(w))
    if expected is None:
        assert torch.equal(packed, ops.rotated_int8_pack(w))
        return
    assert_same_bits(ops.unpack(packed), reference.unpack_centered(expected))
    y = reference.centered_linear(to_numpy(x), expected, bias, relu=relu)
    actual = ops.rotated_int8_linear(x, packed, bias, relu=relu)
    assert_same_bits(actual, torch.from_numpy(y).to(x.dtype))


@given(
    seed=seeds,
    shape=st.tuples(row_counts, input_counts | st.sampled_from([96, 224]), output_counts),
    kinds=st.tuples(value_kinds, st.sampled_from(["normal", "positive", "wide", "tiny"])),
    common=st.sampled_from([0.8, 5, 5, 1e4]),
    layout=layouts,
    dtype=float_dtypes,
    relu=st.booleans(),
)
def test_it_gives_the_references_bits(isa, seed, shape, kinds, common, layout, dtype, relu):
    torch.manual_seed(seed)
    m, k, n = shape
    x = laid_out(random_values(kinds[0], m, k).to(dtype), layout)
    w = laid_out((random_values(kinds[1], n, k) + common * torch.randn(k)).to(dtype), layout)
    check_against_reference(x, w, torch.randn(n), relu)


@pytest.mark.parametrize("outputs", [48, 4500])
def test_a_row_has_the_same_bits_in_any_batch(isa, outputs):
    w, x = head(outputs, 96)[0], torch.randn(140, 96)
    expected = reference.centered_linear(x, reference.quantize_centered_weight(w))
    packed = pack(w)
    for rows in (*range(1, 35), 140):
        assert_same_bits(ops.rotated_int8_linear(x[:rows], packed), expected[:rows])


def test_a_heads_logits_are_far_more_accurate():
    w, x = head()
    errors = [
        (ops.rotated_int8_linear(x, packed) - x.double() @ w.double().T).std()
        for packed in (pack(w), ops.rotated_int8_pack(w))
    ]
    assert 20 * errors[0] < errors[1]


def test_inputs_that_lack_the_common_row_gain_too():
    w, x = head()[0], torch.randn(50, 256)
    assert relative_error(ops.rotated_int8_linear(x, pack(w)), x @ w.T) < 0.004


@pytest.mark.parametrize(
    ("x_size", "w_size"),
    [
        (1e-30, 1),
        (5e36, 1e-4),
        (1, 1e-30),
        (1e-30, 1e26),
        (1e-36, 1e36),
        (1e-40, 1e20),
        (1e30, 1e-39),
    ],
)
def test_any_magnitude_keeps_its_accuracy(isa, x_size, w_size):
    w, x = head(32, 200)
    w, x = w * w_size, x * x_size
    check_against_reference(x, w)
    assert relative_error(ops.rotated_int8_linear(x, pack(w)), x.double() @ w.double().T) < 0.002


def awkward_weights():
    w = head(64, 100)[0]
    yield "one output", w[:1]
    yield "one input", w[:, :1].abs()
    yield "equal rows", w[:1].expand(64, 100)
    yield "a constant column", w.index_fill(1, torch.tensor([3]), 50)
    yield "some zero rows", w.index_fill(0, torch.arange(8), 0)
    yield "some tiny new rows", torch.cat([w, 1e-6 * torch.randn(16, 100)])
    yield "a huge row", torch.cat([w, 1e6 * torch.randn(1, 100)])
    yield "an opposite row", torch.cat([w, -w[:1]])


@pytest.mark.parametrize("name", [name for name, _ in awkward_weights()])
def test_every_row_of_an_awkward_weight_is_accurate(name):
    w = dict(awkward_weights())[name]
    x, packed = torch.randn(200, w.shape[1]), pack(w)
    assert flp.describe(packed).centered
    check_against_reference(x, w)
    for actual, expected in (
        (ops.rotated_int8_linear(x, packed).T, w @ x.T),
        (ops.unpack(packed), w),
    ):
        assert ((actual - expected).norm(dim=1) <= 0.02 * expected.norm(dim=1)).all()


def test_other_weights_get_the_plain_bytes():
    shared, random = head(64, 64)[0], torch.randn(64, 64)
    for w in (random, torch.cat([shared, random]), 0 * random, random[:0], torch.ones(2, 65537)):
        assert torch.equal(pack(w), ops.rotated_int8_pack(w))
    assert torch.equal(pack(shared, taps=2), ops.rotated_int8_pack(shared, taps=2))
    assert not flp.describe(ops.rotated_int8_pack(shared)).centered


def test_a_tied_table_and_the_gradient_see_the_unpacked_weight():
    w, x = head(50, 70)
    packed, indices = pack(w), torch.tensor([[49, 0], [17, 17]])
    unpacked = ops.unpack(packed)
    assert relative_error(unpacked, w) < 0.003
    assert_same_bits(ops.embedding(indices, packed, 70), unpacked[indices])
    ops.rotated_int8_linear(x.requires_grad_(), packed).backward(grad := torch.randn(20, 50))
    torch.testing.assert_close(x.grad, grad @ unpacked)


def test_writing_some_rows_leaves_the_others_as_they_were():
    w, x = head()
    first = packed = pack(w)
    for row in range(40):
        packed = repack(ops.unpack(packed).index_fill(0, torch.tensor(row), 0), packed)
    moves = (ops.unpack(packed) - ops.unpack(first))[40:].abs().amax(1)
    assert moves.quantile(0.9) < 1e-4
    assert relative_error(ops.rotated_int8_linear(x, packed)[:, 40:], x @ w[40:].T) < 2e-5


def test_a_previous_weight_counts_only_while_it_suits():
    w = head(40, 64)[0]
    for previous in (pack(head(40, 64)[0]), pack(w[:, :32]), ops.int8_pack(w)):
        assert torch.equal(pack(w, previous=previous), pack(w))
    changed, factors = w + 0.2 * torch.randn_like(w), reference.rotation_factors(w)
    direction = reference.quantize_centered_weight(w).direction
    expected = reference.quantize_centered_weight(changed, factors, direction)
    assert expected.direction is direction
    assert_same_bits(ops.unpack(repack(changed, pack(w))), reference.unpack_centered(expected))


def test_operators_that_cannot_take_it_name_the_way_out():
    w, x = head(32, 32)
    packed, image = pack(w), x.view(20, 32, 1, 1)
    calls = [
        lambda: ops.experts_linear(x, packed, None, torch.zeros(20, 1, dtype=torch.long), 2),
        lambda: ops.feed_forward_block(x, [packed] * 2, [], None, None, 1e-5, True, True, "relu"),
        lambda: ops.recurrence(x[:, None], packed, None, "rnn_tanh", x[:1]),
        lambda: ops.conv(image, packed, None, [1, 1], [1, 1], [0, 0, 0, 0], [1, 1], 1),
        lambda: ops.conv_block(image, packed, None, [1, 1], [1, 1], [0, 0, 0, 0], [1, 1], 1),
    ]
    for call in calls:
        assert "center=False" in error_of(call)
    assert "expected one from int4_pack" in error_of(ops.int4_linear, x, packed)
    assert "not a packed weight" in error_of(pack, w, previous=torch.zeros_like(packed))
    w[1, 5] = torch.nan
    assert "NaN or inf" in error_of(pack, w, factors_of(packed))
