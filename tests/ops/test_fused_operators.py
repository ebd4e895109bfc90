"""The operators that programs call, against their references and the single operators."""

import pytest
import torch
from helpers import (
    CONFIGS,
    assert_same_bits,
    error_of,
    laid_out,
    layer_with,
    layouts,
    ops,
    random_values,
    seeds,
    value_kinds,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_fakelowp import reference

flags = st.booleans()
widths = st.sampled_from([1, 24, 70, 128])
lengths = st.sampled_from([1, 2, 7, 50, 150])
thread_counts = st.sampled_from([1, 3])


def without_padding(y, ends):
    is_padding = torch.arange(y.size(1)) >= ends[:, None]
    return torch.as_tensor(y).masked_fill(
        is_padding.view(*is_padding.shape, *[1] * (y.dim() - 2)), 0
    )


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from(CONFIGS + CONFIGS[-2:] * 4),
    st.tuples(lengths, widths, widths),
    st.tuples(value_kinds, layouts),
    st.tuples(flags, flags, flags, flags, flags),
    st.sampled_from([None, "relu", "gelu", "silu"]),
    st.sampled_from([None, "layer", "rms"]),
    thread_counts,
)
def test_fused_linear(isa, seed, config, shape, kind, options, function, norm, threads):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    (length, width, inner), (gated, chained, adds, norm_first, pads) = shape, options
    length = min(length, 7) if isa == "portable" else length
    shapes = [(inner, width)] * (1 + gated) + [(40, inner)] * chained
    layers = [layer_with(config, torch.randn(s) / 8, torch.randn(s[0])) for s in shapes]
    x = laid_out(random_values(kind[0], 2 * length, width), kind[1]).unflatten(0, (2, length))
    gains = torch.randn(2, width if norm_first else shapes[-1][0]) if norm else (None, None)
    residual = torch.randn(2, length, shapes[-1][0]) if adds else None
    ends = torch.randint(length + 1, (2,)) if pads else None

    def normalized(y, is_first):
        return ops.norm(y, *gains, 1e-3, norm == "layer") if norm and is_first == norm_first else y

    with torch.no_grad():
        y = layers[0](normalized(x, True))
        y = ops.apply_function(y, function) if function else y
        y = y * layers[1](normalized(x, True)) if gated else y
        y = layers[-1](y) if chained else y
        y = normalized(y + residual if adds else y, False)
        operands = [layer.packed for layer in layers], [layer.bias for layer in layers]
        steps = function, gated, chained, residual, norm, *gains, 1e-3, norm_first, ends
        (actual,) = ops.fused_linear(x, *operands, *steps, **config.operator_options())
    assert_same_bits(actual, without_padding(y, ends) if pads else y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_several_layers_give_a_result_each(isa, dtype):
    x, weights = torch.randn(3, 40, 50).to(dtype), [torch.randn(n, 50) for n in (33, 16, 1)]
    packed = [ops.rotated_int8_pack(weights[0]), ops.int4_pack(weights[1]), weights[2]]
    expected = (
        ops.rotated_int8_linear(x, packed[0]),
        ops.int4_linear(x, packed[1]),
        ops.float_fc(x, weights[2].T, in_num_col_dims=2),
    )
    for count in (2, 3):
        for pair in zip(ops.fused_linear(x, packed[:count], []), expected[:count], strict=True):
            assert_same_bits(*pair)


def heads_of(kind, *shape):
    return random_values(kind, *shape).transpose(1, 2)


@settings(max_examples=25)
@given(
    seeds,
    st.tuples(lengths, lengths, st.sampled_from([1, 16, 24])),
    value_kinds,
    flags,
    st.integers(0, 2),
    thread_counts,
)
def test_written_attention(isa, seed, shape, kind, divide, count, threads):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    queries, keys, size = shape
    operands = [
        heads_of(kind, 2, n, heads, size) for n, heads in ((queries, 2), (keys, 1), (keys, 1))
    ]
    addends = [torch.randn(2, keys, queries).mT, random_values(kind, 2, 1, 1, keys)][:count]
    assert_same_bits(
        ops.written_attention(*operands, addends, 0.3, divide),
        reference.written_attention(*operands, addends, 0.3, divide),
    )


@settings(max_examples=25)
@given(seeds, lengths, flags, thread_counts)
def test_attention_within_lengths(isa, seed, length, causal, threads):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    operands = [heads_of("normal", 3, length, heads, 16) for heads in (4, 2, 2)]
    ends = torch.randint(length + 1, (3,))
    seen = (torch.arange(length) < ends[:, None])[:, None, None]
    whole = ops.attention(*operands, seen, causal=causal)
    assert_same_bits(
        ops.attention(*operands, causal=causal, lengths=ends), without_padding(whole, ends)
    )
    whole = ops.written_attention(*operands, [torch.where(seen, 0, -3e38)])
    assert_same_bits(
        ops.written_attention(*operands, [], lengths=ends), without_padding(whole, ends)
    )


@settings(max_examples=25)
@given(
    seeds,
    lengths,
    st.sampled_from([2, 16, 70]),
    value_kinds,
    st.sampled_from([1, 2]),
    thread_counts,
)
def test_rope(seed, length, size, kind, batch, threads):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    x, (cos, sin) = heads_of(kind, 2, length, 3, size), torch.randn(2, batch, 1, size, length).mT
    assert_same_bits(ops.rope(x, cos, sin), reference.rope(x, cos, sin))


def test_appending_takes_back_positions_only_if_nothing_can_see_them():
    first, second = torch.randn(2, 1, 2, 3, 4)
    longer = ops._append(torch.randn(1, 2, 20, 4), first)
    shorter, address = ops._rewound(longer, 3, 20), longer.data_ptr()
    assert ops._append(shorter, second).data_ptr() != address
    assert torch.equal(longer[:, :, 20:], first)
    del longer
    again = ops._append(shorter, second)
    assert again.data_ptr() == address and torch.equal(again, torch.cat([shorter, second], 2))


def test_appending_never_changes_an_earlier_view():
    whole = torch.randn(2, 3, 60, 4)
    views = [whole[:, :, :1]]
    for end in range(2, 61):
        views.append(ops._append(views[-1], whole[:, :, end - 1 : end]))
        ops._append(views[-2], torch.zeros(2, 3, 2, 4))  # a second branch from the same past
    assert all(torch.equal(view, whole[:, :, : view.size(2)]) for view in views)
    assert len({view.untyped_storage() for view in views}) <= 10
    window = ops._append(views[-1][:, :, -5:], whole[:, :, :2])
    assert torch.equal(window, torch.cat([whole[:, :, -5:], whole[:, :, :2]], 2))
    assert ops._without_reserve(window).untyped_storage().nbytes() == window.nbytes


def test_bad_input_names_its_cause():
    x, square, heads = torch.ones(2, 3, 8), torch.ones(8, 8), torch.ones(2, 1, 3, 8)
    for cause, call in {
        "layer 1 is 5 to 8, but it is given 8": lambda: ops.fused_linear(
            x, [square, square[:, :5]], []
        ),
        "at most 4": lambda: ops.fused_linear(x, [square] * 5, []),
        "a gate needs two layers": lambda: ops.fused_linear(x, [square], [], gated=True),
        "no step after them": lambda: ops.fused_linear(x, [square] * 2, [], "relu"),
        "residual has shape [2, 8]": lambda: ops.fused_linear(x, [square], [], residual=x[0, :2]),
        "lengths holds 4": lambda: ops.fused_linear(x, [square], [], lengths=torch.tensor([1, 4])),
        "equally many": lambda: ops.attention(
            heads[:, :, :1], heads, heads, lengths=torch.tensor([1, 1])
        ),
        "at least one position": lambda: ops.written_attention(
            heads, heads[:, :, :0], heads[:, :, :0], []
        ),
        "heads of even size": lambda: ops.rope(heads[..., :3], heads, heads),
        "but the input has 1": lambda: ops._append(heads, heads[:1]),
        "does not fit new positions": lambda: ops._append(heads, heads[..., :1]),
    }.items():
        assert cause in error_of(call)


def test_a_program_checks_its_instructions():
    program = torch.classes.fakelowp._Program(1)
    for cause, instruction in {
        "no register 1": ("aten::neg", "", [1], [-1], []),
        "no register -1": ("aten::neg", "", [-1], [-1], []),
        "no slot 99": ("aten::neg", "", [0], [99], []),
        "takes 2 operands": ("add", "", [0], [], []),
        "no instruction nonsense": ("nonsense", "", [0], [], []),
    }.items():
        assert cause in error_of(program.add_instruction, *instruction)
    assert "takes 1 inputs" in error_of(program.bind([]).start, [], [])
    program.add_instruction("mul", "", [0, program.add_constant(2**62)], [], [])
    assert [program.bind([]).start([], [n]).advance()[1] for n in (1, 2)] == [
        "",
        "a size overflows",
    ]
