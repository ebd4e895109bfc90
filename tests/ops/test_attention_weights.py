import pytest
import torch
from helpers import assert_same_bits, error_of, float_dtypes, ops, random_values, seeds, value_kinds
from hypothesis import given
from hypothesis import strategies as st

from torch_fakelowp import reference


@given(
    st.tuples(
        st.integers(0, 2), st.integers(1, 3), st.integers(0, 5), st.integers(0, 40) | st.just(700)
    ),
    st.sampled_from([None, torch.bool, torch.float32]),
    st.booleans(),
    value_kinds,
    float_dtypes,
    seeds,
)
def test_against_the_reference(isa, shape, mask_type, causal, kind, dtype, seed):
    torch.manual_seed(seed)
    scores = random_values(kind, *shape).to(dtype)
    scores = scores.mT.contiguous().mT if seed % 2 else scores
    mask = None if mask_type is None else torch.randn(shape[0], 1, *shape[2:]).relu().log()
    mask = mask > -1 if mask_type == torch.bool else mask
    expected = reference.attention_weights(
        scores.double().numpy(), None if mask is None else mask.numpy(), causal=causal, scale=0.3
    )
    actual = ops.attention_weights(scores, mask, causal=causal, scale=0.3)
    assert_same_bits(actual, torch.from_numpy(expected).to(dtype))


def test_it_is_a_softmax_with_its_gradient():
    scores, bias = (torch.randn(2, 3, 4, 6, requires_grad=True) for _ in range(2))
    later = torch.ones(4, 6, dtype=torch.bool).triu(3)
    expected = (scores * 0.5 + bias).masked_fill(later, -torch.inf).softmax(-1)
    actual, grad = (
        ops.attention_weights(scores, bias, causal=True, scale=0.5),
        torch.randn(2, 3, 4, 6),
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [scores, bias], grad) for y in (actual, expected))
    )


def test_an_overflow_spoils_its_row_unless_it_is_hidden():
    scores = torch.tensor([[0, torch.inf], [0, torch.inf], [1, 1]])[None, None]
    mask = torch.tensor([[True, True], [True, False], [False, False]])
    expected = torch.tensor([[torch.nan, torch.nan], [1, 0], [0, 0]])
    assert_same_bits(ops.attention_weights(scores, mask)[0, 0], expected)


@pytest.mark.parametrize(
    ("shapes", "words"), [([(2, 2)], "scores has shape"), ([(1, 1, 2, 2), (3,)], "mask has shape")]
)
def test_bad_shapes(shapes, words):
    assert words in error_of(ops.attention_weights, *map(torch.ones, shapes))
