import pytest
import torch
from helpers import assert_same_bits, laid_out, layouts, ops, random_values, seeds, value_kinds
from hypothesis import given
from hypothesis import strategies as st

from torch_fakelowp import reference

UNARY = "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan atan erf".split()
EDGES = [0.0, 1e-45, 1e-38, 2**-20, 0.5, 1, 2, 3, 4, 88.72, 88.73, 103.9, 104.1, 2**20, 2**24 + 2]
EDGES = torch.tensor([*EDGES, 3.4e38, torch.inf, torch.nan])
EDGES = torch.cat([EDGES, -EDGES])


def any_floats(count):
    """Every exponent is as likely as any other."""
    bits = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32)
    return torch.cat([bits.view(torch.float32), 8 * torch.randn(count), EDGES])


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.float()
    is_special = ~rounded.isfinite() | (exact == 0)
    assert_same_bits(actual[is_special], rounded[is_special])
    ulp = (rounded.abs().double().log2().floor().clamp(min=-126) - 23).exp2()
    assert ((actual - exact).abs() / ulp)[~is_special].max() <= ulps


@pytest.mark.parametrize("name", UNARY)
def test_unary(name, isa):
    x = any_floats(20_001)
    y = ops.elementary(x, name)
    assert_same_bits(y, reference.elementary(x.numpy(), name))
    assert_within_ulps(
        y, getattr(torch, name)(x.double()), {"rsqrt": 1.5, "exp": 1}.get(name, 0.501)
    )


@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_binary(name, isa):
    pairs = torch.cartesian_prod(EDGES, EDGES).T
    x = torch.cat([any_floats(9000), torch.rand(5000) * 30, torch.randn(5000), pairs[0]])
    y = torch.cat(
        [any_floats(9000).flip(0), torch.randn(5000), torch.randint(-9, 9, (5000,)), pairs[1]]
    )
    result = ops.elementary(x, name, y)
    assert_same_bits(result, reference.elementary(x.numpy(), name, y.numpy()))
    assert_within_ulps(result, getattr(torch, name)(x.double(), y.double()), 0.501)


def test_results_that_float32_can_hold_are_exact():
    powers = torch.arange(-140.0, 127)
    assert_same_bits(ops.elementary(ops.elementary(powers, "exp2"), "log2"), powers)
    digits = torch.arange(11.0)
    assert_same_bits(
        ops.elementary(torch.full((11,), 10.0), "pow", digits), (10 ** digits.long()).float()
    )
    assert_same_bits(ops.elementary((10 ** digits.long()).float(), "log10"), digits)


@given(
    st.sampled_from([*UNARY, "pow"]),
    st.integers(0, 5),
    st.integers(0, 40),
    value_kinds,
    layouts,
    seeds,
)
def test_tails_and_strides(name, rows, columns, kind, layout, seed):
    torch.manual_seed(seed)
    x = laid_out(random_values(kind, rows, columns), layout)
    other = torch.randn(rows, columns) if name == "pow" else None
    expected = reference.elementary(x.numpy(), name, None if other is None else other.numpy())
    assert_same_bits(ops.elementary(x, name, other), expected)


def test_errors():
    x = torch.ones(3)
    for arguments, message in [
        ((x, "gamma"), "function is 'gamma', expected one of 'sqrt'"),
        ((x, "pow"), "pow takes two tensors"),
        ((x, "exp", x), "exp takes one tensor"),
        ((x.double(), "exp"), "x is float64, expected float32"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops.elementary(*arguments)
