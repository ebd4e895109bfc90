import pytest
import torch
from helpers import (
    CONFIGS,
    assert_same_bits,
    error_of,
    every_config,
    keep_blocks,
    laid_out,
    layouts,
    ops,
    random_values,
    seeds,
)
from hypothesis import given
from hypothesis import strategies as st

import torch_fakelowp as flp
from torch_fakelowp import reference
from torch_fakelowp.schemes import PlainWeight


def run(config, x, packed, *arguments):
    return ops.experts_linear(x, packed, *arguments, **config.operator_options())


def from_the_whole_layer(config, x, packed, bias, experts, count, *rest):
    rows = x if x.dim() == 3 else x[:, None].expand(-1, experts.shape[1], -1)
    results = config.multiply(rows, packed, bias).unflatten(-1, (count, -1))
    return reference.experts_linear(results, experts, *rest)


@given(
    seed=seeds,
    config=st.sampled_from([*CONFIGS, flp.SparseConfig((3, 2))]),
    shape=st.tuples(st.sampled_from([0, 1, 2, 9, 70]), st.integers(0, 3), st.integers(1, 5)),
    sides=st.tuples(st.sampled_from([2, 10, 16, 48, 130]), st.sampled_from([1, 31, 64])),
    options=st.tuples(*[st.booleans()] * 3),
    gate=st.sampled_from([None, "silu", "gelu"]),
    layout=layouts,
    threads=st.integers(1, 3),
)
def test_an_expert_is_a_range_of_the_layers_outputs(
    isa, seed, config, shape, sides, options, gate, layout, threads
):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    (tokens, slots, count), (outputs, inputs), (by_slot, has_bias, has_shares) = (
        shape,
        sides,
        options,
    )
    packed = config.pack(
        PlainWeight(keep_blocks(torch.randn(count * outputs, inputs), (1, 4), 0.6))
    )
    x = laid_out(random_values("special", tokens * (slots if by_slot else 1), inputs), layout)
    x = x.unflatten(0, (tokens, slots)) if by_slot else x
    experts = laid_out(torch.randint(count + 1, (tokens, slots), dtype=torch.int32), layout)
    bias = torch.randn(count * outputs) if has_bias else None
    shares = laid_out(torch.rand(tokens, slots), layout) if has_shares else None
    arguments = (config, x, packed, bias, experts, count, shares, None if has_shares else gate)
    assert_same_bits(run(*arguments), from_the_whole_layer(*arguments))


@every_config
def test_one_busy_expert_among_idle_ones(config):
    torch.set_num_threads(3)
    packed, x = config.pack(PlainWeight(torch.randn(8 * 48, 40))), torch.randn(400, 40)
    experts = torch.stack([torch.full((400,), 5), torch.arange(400).clamp(max=8)], 1)
    arguments = (config, x, packed, torch.randn(8 * 48), experts, 8)
    assert_same_bits(run(*arguments), from_the_whole_layer(*arguments))


@pytest.mark.parametrize("x_shape", [(6, 10), (6, 2, 10)])
def test_gradients_are_those_of_the_unpacked_weight(x_shape):
    packed, experts = ops.int4_pack(torch.randn(12, 10)), torch.randint(4, (6, 2))
    x, bias = torch.randn(x_shape, requires_grad=True), torch.randn(12, requires_grad=True)
    whole = (x.view(6, -1, 10) @ ops.unpack(packed).t() + bias).view(6, -1, 3, 4)
    plain = (whole * (experts[..., None] == torch.arange(3))[..., None]).sum(2)
    grad = torch.randn(6, 2, 4)
    actual = torch.autograd.grad(ops.experts_linear(x, packed, bias, experts, 3), (x, bias), grad)
    torch.testing.assert_close(actual, torch.autograd.grad(plain, (x, bias), grad))
    assert "no gradient with shares" in error_of(
        ops.experts_linear, x, packed, bias, experts, 3, None, "silu"
    )


def test_bad_input_names_its_cause():
    x, packed, experts = torch.ones(2, 8), ops.int8_pack(torch.ones(9, 8)), torch.zeros(2, 1).long()

    def error(x=x, experts=experts, count=3, **options):
        return error_of(ops.experts_linear, x, packed, None, experts, count, **options)

    assert "experts holds 4, expected 0 to 2, or 3 for none" in error(experts=experts + 4)
    assert "experts holds -1" in error(experts=experts - 1)
    assert "experts is float32" in error(experts=experts.float())
    assert "expected (tokens, slots)" in error(experts=experts[0])
    assert "a positive divisor of the weight's 9 rows" in error(count=2)
    assert "a row for each token or for each slot" in error(x=x[:1])
    assert "last dimension of 8" in error(x=x[:, :7])
    assert "shares has shape [2, 8]" in error(shares=x)
    assert "at most one" in error(shares=x[:, :1], gate="silu")
    assert "a gate cannot halve" in error(gate="silu")
