import numpy as np
import pytest
import torch
from helpers import (
    CONFIGS,
    assert_same_bits,
    error_of,
    laid_out,
    layouts,
    linear_of,
    ops,
    random_values,
    seeds,
    value_kinds,
)
from hypothesis import given
from hypothesis import strategies as st

import torch_fakelowp as flp
from torch_fakelowp import reference
from torch_fakelowp.schemes import PlainWeight

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@given(
    seed=seeds,
    config=st.sampled_from(CONFIGS),
    cell=st.sampled_from([*GATES, "projected"]),
    units=st.sampled_from([1, 7, 16, 37, 130]),
    sizes=st.lists(st.sampled_from([1, 2, 3, 26]), min_size=1, max_size=5),
    options=st.tuples(*[st.booleans()] * 3),
    kind=value_kinds,
    layout=layouts,
    threads=st.integers(1, 3),
)
def test_against_the_reference(
    isa, seed, config, cell, units, sizes, options, kind, layout, threads
):
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    is_packed, has_bias, reverse = options
    sizes = sorted(sizes, reverse=True) if is_packed else [sizes[0]] * len(sizes)
    projection = config.pack(PlainWeight(torch.randn(5, units))) if cell == "projected" else None
    cell, width = ("lstm", 5) if cell == "projected" else (cell, units)
    gates = GATES[cell] * units
    packed, bias = (
        config.pack(PlainWeight(torch.randn(gates, width) / 4)),
        torch.randn(gates) if has_bias else None,
    )
    rows = laid_out(random_values(kind, sum(sizes), gates), layout)
    hidden = laid_out(torch.randn(sizes[0], width), layout)
    memory = torch.randn(sizes[0], units) if cell == "lstm" else None

    outputs, *states = reference.recurrence(
        rows.split(sizes),
        linear_of(config, packed, bias),
        cell,
        hidden,
        memory,
        None if projection is None else linear_of(config, projection),
        reverse,
    )
    from_inputs, batch_sizes = (
        (rows, torch.tensor(sizes)) if is_packed else (rows.unflatten(0, (-1, sizes[0])), None)
    )
    y, *last = ops.recurrence(
        from_inputs,
        packed,
        bias,
        cell,
        hidden,
        memory,
        projection,
        batch_sizes,
        reverse,
        **config.operator_options(),
    )
    for actual, expected in zip(
        (y.flatten(0, -2), *last), (np.concatenate(outputs), *states), strict=True
    ):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("config", [flp.Int8Config(rotate=True), flp.Int4Config()])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_large_weight_gives_the_same_bits_in_both_orders(isa, config, threads):
    torch.set_num_threads(threads)
    units, sizes = 900, [2, 1, 1, 1, 1]
    packed, bias = (
        config.pack(PlainWeight(torch.randn(3 * units, units) / 30)),
        torch.randn(3 * units),
    )
    rows, hidden = torch.randn(sum(sizes), 3 * units), torch.randn(sizes[0], units)
    linear = linear_of(config, packed, bias)
    expected, *_ = reference.recurrence(rows.split(sizes), linear, "gru", hidden)
    y, *_ = ops.recurrence(rows, packed, bias, "gru", hidden, batch_sizes=torch.tensor(sizes))
    assert_same_bits(y, np.concatenate(expected))


def test_bad_input_names_its_cause():
    state, rows = torch.ones(2, 4), torch.ones(5, 16)
    usual = {"from_inputs": torch.ones(3, 2, 16), "packed": ops.int8_pack(torch.ones(16, 4))}
    usual |= {"bias": None, "cell": "lstm", "hidden": state, "memory": state}

    def error(**changes):
        return error_of(ops.recurrence, **usual | changes)

    assert "cell is 'elman'" in error(cell="elman")
    assert "takes a memory" in error(memory=None)
    assert "'gru' has 3 gate(s) for each of 4 units" in error(cell="gru", memory=None)
    assert "hidden has shape [2, 3]" in error(hidden=state[:, :3])
    assert "memory has shape [1, 4]" in error(memory=state[:1])
    assert "expected (steps, 2, gates)" in error(from_inputs=rows)
    assert "a last dimension of 16" in error(from_inputs=torch.ones(3, 2, 15))
    assert "batch_sizes[1] is 2, expected 0 to 1" in error(
        from_inputs=rows, batch_sizes=torch.tensor([1, 2, 2])
    )
    assert "batch_sizes add up to 4" in error(from_inputs=rows, batch_sizes=torch.tensor([2, 2]))
    assert "the projection has 3 outputs" in error(projection=ops.int8_pack(torch.ones(3, 4)))
