import pytest
import torch
from helpers import (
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

factors = st.sampled_from([1.0, 1.0, 0.0, -0.3])


@given(
    seed=seeds,
    shape=st.tuples(row_counts, input_counts, output_counts),
    kind=value_kinds,
    layout=layouts,
    dtype=float_dtypes,
    storage=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    bias_dimensions=st.integers(0, 2),
    options=st.fixed_dictionaries({"alpha": factors, "beta": factors, "relu": st.booleans()}),
)
def test_matches_reference(
    isa, seed, shape, kind, layout, dtype, storage, bias_dimensions, options
):
    torch.manual_seed(seed)
    m, k, n = shape
    x, w = laid_out(random_values(kind, m, k).to(dtype), layout), torch.randn(n, k)
    bias = [None, random_values(kind, n), laid_out(random_values(kind, m, n), layout)][
        bias_dimensions
    ]
    packed = ops.float_pack(laid_out(w, layout), dtype=storage)
    assert_same_bits(ops.unpack(packed), w.to(storage).float())
    expected = reference.float_linear(to_numpy(x), ops.unpack(packed), bias, **options)
    assert_same_bits(
        ops.float_linear(x, packed, bias, **options), torch.from_numpy(expected).to(dtype)
    )


def test_a_product_is_not_rounded_before_it_is_added(isa):
    x = torch.tensor([[1.0, 1 + 2**-23]])
    w = torch.tensor([[2.0**24 + 2, 1 - 2**-23]])  # the sum is just under a tie
    assert ops.float_linear(x, ops.float_pack(w)).item() == 2**24 + 2
    assert reference.float_linear(x, w).item() == 2**24 + 2


def test_only_finite_weights_count_as_overflowing():
    w = torch.tensor([[float("inf"), float("nan"), 65519.0]])
    assert_same_bits(ops.unpack(ops.float_pack(w, dtype=torch.float16)), w.half().float())
    w[0, 2] = 65520
    with pytest.raises(RuntimeError, match="65520, which overflows float16"):
        ops.float_pack(w, dtype=torch.float16)
