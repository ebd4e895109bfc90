"""A block operator gives the bits of the single operators, which have references."""

import torch
from helpers import assert_same_bits, error_of, ops, random_values, seeds, value_kinds
from hypothesis import given, settings
from hypothesis import strategies as st

flags = st.booleans()
widths = st.sampled_from([1, 24, 70, 128])
lengths = st.sampled_from([0, 1, 2, 7, 50, 150])


class Half:
    """Random layers and a norm. Every other layer lacks a bias."""

    def __init__(self, width, shapes, center, norm_first):
        self.packed = [ops.rotated_int8_pack(torch.randn(shape) / 8) for shape in shapes]
        self.biases = [torch.randn(rows * (i % 2)) for i, (rows, _) in enumerate(shapes)]
        self.norm = (torch.randn(width), torch.randn(width) if center else None, 1e-5, center)
        self.norm_first = norm_first
        self.arguments = (self.packed, self.biases, *self.norm, norm_first)

    def linear(self, index, x):
        bias = self.biases[index]
        return ops.rotated_int8_linear(x, self.packed[index], bias if len(bias) else None)

    def around(self, work, x):
        if self.norm_first:
            return x + self.linear(-1, work(ops.norm(x, *self.norm)))
        return ops.norm(x + self.linear(-1, work(x)), *self.norm)


@settings(max_examples=40)
@given(
    seeds,
    st.tuples(lengths, widths, widths),
    value_kinds,
    st.tuples(flags, flags, flags),
    st.sampled_from(["relu", "gelu", "gelu_tanh", "silu"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([1, 3]),
)
def test_feed_forward(isa, seed, shape, kind, options, function, dtype, threads):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    (rows, width, inner), (is_gated, *norm) = shape, options
    half = Half(width, [(inner, width)] * (1 + is_gated) + [(width, inner)], *norm)

    def work(x):
        return ops.apply_function(half.linear(0, x), function) * (
            half.linear(1, x) if is_gated else 1
        )

    x = random_values(kind, width, rows).to(dtype).t()
    expected = half.around(work, x.float()).to(dtype)
    assert_same_bits(ops.feed_forward_block(x, *half.arguments, function), expected)


@settings(max_examples=40)
@given(
    seeds,
    st.tuples(lengths, widths, st.sampled_from([2, 16, 24])),
    st.sampled_from([None, 0, 19]),
    st.sampled_from([None, 1, 3]),
    st.tuples(flags, flags, flags, flags),
    st.sampled_from([1, 3]),
)
def test_attention(isa, seed, shape, cached, sharers, options, threads):
    """Without ``sharers``, one layer gives queries, keys and values."""
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    (length, width, size), (turns, norms_heads, *norm) = shape, options
    inner = 2 * (sharers or 1) * size
    inputs = [(inner, width), *[(2 * size, width)] * 2] if sharers else [(3 * inner, width)]
    half = Half(width, [*inputs, (width, inner)], *norm)
    past = torch.randn(2, 2, 2, cached or 0, size)
    extras = {"mask": torch.rand(2, 1, 1, (cached or 0) + length) < 0.8, "causal": True}
    extras |= {name: torch.randn(1, length, size) for name in ("cos", "sin") if turns}
    extras |= {name: torch.randn(size) for name in ("query_norm", "key_norm") if norms_heads}
    caches = []

    def prepared(heads, norm):
        heads = ops.norm(heads, extras[norm], None, 1e-5, False) if norms_heads else heads
        first, second = heads.chunk(2, -1)
        return (
            heads * extras["cos"] + torch.cat([-second, first], -1) * extras["sin"]
            if turns
            else heads
        )

    def work(x):
        parts = [half.linear(i, x) for i in range(3)] if sharers else half.linear(0, x).chunk(3, -1)
        query, key, value = (part.unflatten(2, (-1, size)).transpose(1, 2) for part in parts)
        caches.extend(torch.cat([past, torch.stack([prepared(key, "key_norm"), value])], 3))
        query = prepared(query, "query_norm")
        return ops.attention(query, *caches, extras["mask"], causal=True, scale=0.3).flatten(2)

    x = torch.randn(2, length, width)
    expected = half.around(work, x)
    arguments = (*half.arguments, size, 0.3)
    if cached is None:
        assert_same_bits(ops.attention_block(x, *arguments, **extras), expected)
    else:
        room = torch.cat([past, torch.full((2, 2, 2, length + 5, size), torch.nan)], 3)
        result = ops.cached_attention_block(x, *room[..., :-5, :], *arguments, **extras)
        assert_same_bits(result, expected)
        assert_same_bits(room[..., :-5, :], torch.stack(caches))
        assert room[..., -5:, :].isnan().all()


def test_bad_input_names_its_cause():
    x, good = torch.ones(1, 3, 8), Half(8, [(8, 8)] * 4, True, True).arguments

    def feed_forward(*shapes):
        return error_of(ops.feed_forward_block, x, *Half(8, shapes, True, True).arguments, "gelu")

    assert "packed has 1 weights" in feed_forward((8, 8))
    assert "layer 1 is 5 to 9, but the block has 8" in feed_forward((5, 8), (9, 5))
    assert "layer 0 has 5 outputs, but the last layer has 6" in feed_forward((5, 8), (8, 6))
    assert "heads of size 3" in error_of(ops.attention_block, x, *good, 3, 1.0)
    assert "cos and sin come together" in error_of(ops.attention_block, x, *good, 4, 1.0, cos=x)
    for cache, cause in (((1, 2, 2, 4), "too few"), ((1, 1, 3, 4), "expected [1, 2, 3, 4]")):
        caches = torch.ones(2, *cache)
        assert cause in error_of(ops.cached_attention_block, x, *caches, *good, 4, 1.0)
