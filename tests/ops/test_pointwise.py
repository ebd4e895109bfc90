"""Norms, functions, rotary tables and lookups."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_bits,
    error_of,
    every_config,
    float_dtypes,
    input_counts,
    laid_out,
    layouts,
    make_layer,
    ops,
    random_values,
    row_counts,
    seeds,
    to_numpy,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

import torch_fakelowp as flp
from torch_fakelowp import reference

FUNCTIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


@given(
    seeds,
    row_counts,
    input_counts,
    value_kinds,
    layouts,
    float_dtypes,
    st.sampled_from(list(FUNCTIONS)),
)
def test_functions_give_the_references_bits(isa, seed, rows, columns, kind, layout, dtype, name):
    torch.manual_seed(seed)
    x = laid_out((3 * random_values(kind, rows, columns)).to(dtype), layout)
    expected = torch.from_numpy(reference.apply_function(to_numpy(x), name))
    assert_same_bits(ops.apply_function(x, name), expected.to(dtype))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_close_to_the_true_ones_everywhere(name):
    large = torch.logspace(-37, 38, 2000)
    x = torch.cat([torch.linspace(-30, 30, 100_001), large, -large])
    error = ops.apply_function(x, name) - FUNCTIONS[name](x.double())
    limit = 2e-7 if name == "sigmoid" else (3e-5 * x.abs()).clamp(max=4e-6) + 3e-7 * x.relu()
    assert (error.abs() <= limit).all()


@given(
    seeds,
    row_counts,
    input_counts,
    value_kinds,
    layouts,
    float_dtypes,
    st.booleans(),
    st.integers(0, 2),
)
def test_norms_give_the_references_bits(
    isa, seed, rows, columns, kind, layout, dtype, center, given
):
    torch.manual_seed(seed)
    x = laid_out(random_values(kind, rows, columns).to(dtype), layout)
    parameters = [*torch.randn(columns, given).to(dtype).t(), None, None][:2]
    expected = reference.norm(to_numpy(x), *map(to_numpy, parameters), 1e-6, center)
    assert_same_bits(ops.norm(x, *parameters, 1e-6, center), torch.from_numpy(expected).to(dtype))


@pytest.mark.parametrize("name", [*FUNCTIONS, "layer norm", "rms norm"])
def test_values_and_gradients_are_close_to_torchs(name):
    x, weight, bias = inputs = [
        torch.randn(*shape, requires_grad=True) for shape in ([5, 70], [70], [70])
    ]
    if name in FUNCTIONS:
        ours, theirs = (lambda: ops.apply_function(x, name)), FUNCTIONS[name](x)
    elif name == "layer norm":
        ours, theirs = (lambda: ops.norm(x, weight, bias)), F.layer_norm(x, [70], weight, bias)
    else:
        ours, theirs = (
            (lambda: ops.norm(x, weight, None, 1e-5, False)),
            F.rms_norm(x, [70], weight, 1e-5),
        )
    assert_same_bits(ours(), torch.no_grad()(ours)())
    torch.testing.assert_close(ours(), theirs)
    grad = torch.randn_like(x)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, grad, materialize_grads=True) for y in (ours(), theirs))
    )


def test_rotary_tables_give_the_references_bits_and_are_rounded_truths():
    positions, frequencies = torch.randint(-5, 2**20, (3, 50)), torch.logspace(0, -6, 33)
    tables = ops.rotary_tables(positions, frequencies, 1.25)
    angles = (positions[..., None] * frequencies).double().tile(2)
    plain = reference.rotary_tables(positions, frequencies, 1.25)
    for table, expected, truth in zip(tables, plain, (angles.cos(), angles.sin()), strict=True):
        assert_same_bits(table, expected)
        assert (table - 1.25 * truth).abs().max() < 1e-7


@every_config
def test_a_lookup_gives_rows_of_the_unpacked_weight(config):
    packed, indices = make_layer(config, 70, 37).packed, torch.randint(37, (9, 4)).t()
    if isinstance(config, flp.SparseConfig):
        assert "cannot be looked up" in error_of(ops.embedding, indices, packed, 70)
    else:
        expected = ops.unpack(packed)[indices]
        assert_same_bits(ops.embedding(indices, packed, 70), expected)


def test_bad_input_names_its_cause():
    packed, x = ops.rotated_int8_pack(torch.ones(3, 8)), torch.ones(2, 8)
    for index in (-1, 3):
        with pytest.raises(IndexError, match=f"index {index} is out of range for a table of 3"):
            ops.embedding(torch.tensor([index]), packed, 8)
    assert "indices is float32" in error_of(ops.embedding, x, packed, 8)
    assert "the table has 8" in error_of(ops.embedding, x.long(), packed, 9)
    assert "weight has shape [7]" in error_of(ops.norm, x, torch.ones(7))
    assert "function is 'swish'" in error_of(ops.apply_function, x, "swish")
