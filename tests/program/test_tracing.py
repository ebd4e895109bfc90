"""A program does what its code does at any size, and with any kind of argument and result."""

import collections
import dataclasses
import math
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import WARM_CALL, assert_as_plain, is_program, module_of, warm
from torch import nn

import torch_fakelowp as flp
from torch_fakelowp.program import calls, tracer

TABLE = torch.linspace(-1, 1, 6 * 8).view(6, 8)


def assigned(x):
    y = x.clone()
    y[:, 1:] = x[:, :-1]
    y[..., 0] = 7
    return y


def written_through_a_view(x):
    y = x + 1
    before = y * 2
    y.transpose(0, 1).relu_()
    y += before
    return y


def written_after_it_is_read(x):
    y = F.linear(x, TABLE.T @ TABLE)
    z = y.sigmoid()
    x = x * 1
    total = F.linear(z, TABLE.T @ TABLE)
    x.view(-1).zero_()
    return total + x


# Each takes and gives a tensor of (batch, positions, 8).
STEPS = {
    "view": lambda x: x.reshape(x.shape[0], -1, 2, 4).transpose(2, 3).flatten(2),
    "layout": lambda x: (
        x.transpose(0, 1).contiguous().view(-1, 8).view(x.size(1), -1, 8).transpose(0, 1)
    ),
    "table": lambda x: x[:, :6] + TABLE[: x.shape[1]],
    "last": lambda x: x[:, -3:],
    "shift": lambda x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "grow": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)),
    "halve": lambda x: x[:, : math.ceil(x.shape[1] / 2)],
    "stride": lambda x: x[:, ::2],
    "scale": lambda x: x / x.shape[1] + x.numel(),
    "root": lambda x: x * x.shape[1] ** -0.5,
    "branch": lambda x: x.tanh() if x.shape[1] > 3 and isinstance(x.shape[0], int) else x.exp(),
    "values": lambda x: -x if (x[0] > 0).all() else x + 1,
    "squeeze": lambda x: x + x[:, 0].squeeze().dim(),
    "mask": lambda x: x.masked_fill(torch.arange(x.size(1))[:, None] > x.size(1) // 2, 0),
    "found": lambda x: x + x[x > 0].shape[0],
    "item": lambda x: x[:, : (x[0, :, 0] > -9).sum().item()],
    "loop": lambda x: torch.stack([row.cumsum(0) for row in x]),
    "chunks": lambda x: torch.cat([part.flip(1) for part in x.split(3, 1)], 1),
    "broadcast": lambda x: x + x[:1] * x[:, :1],
    "constant": lambda x: x * torch.tensor([len(x)] * 8),
    "norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * TABLE[0],
    "linear": lambda x: F.linear(F.gelu(F.linear(x, TABLE)), TABLE.T, TABLE[1]) + x,
    "attention": lambda x: (
        F.scaled_dot_product_attention(
            *[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3, is_causal=True
        )
        .transpose(1, 2)
        .flatten(2)
    ),
    "assign": assigned,
    "in place": written_through_a_view,
    "hazard": written_after_it_is_read,
}
SIZES = [(1, 1), (2, 5), (1, 4), (3, 1), (2, 2), (4, 9), (8, 8)]


def example(batch, length):
    return torch.randn(batch, length, 8)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("traced", [(1, 1), (2, 5), (8, 8)])
def test_each_step_at_other_sizes(name, traced):
    model = module_of(lambda _, x: STEPS[name](x))
    warm(model, example(*traced))
    for sizes in SIZES:
        assert_as_plain(model, example(*sizes))


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=6),
    st.lists(st.sampled_from(SIZES), min_size=3, max_size=3),
)
def test_random_chains_of_steps(names, sizes):
    def forward(_, x):
        for name in names:
            x = STEPS[name](x)
        return x, x.shape

    model = module_of(forward)
    for each in [sizes[0]] * 5 + sizes[1:] * 4:
        assert_as_plain(model, example(*each))


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], calls.Tracing
    monkeypatch.setattr(calls, "Tracing", lambda *args: made.append(1) or trace(*args))
    return made


@torch.no_grad()
def test_the_first_calls_are_not_traced_and_one_trace_serves_every_length(traces):
    model = flp.fuse(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval())
    for length in range(1, 60):
        model(example(1 + length % 3, length))
        assert len(traces) == (length > 3)
        assert is_program(model) == (length > 4)


@torch.no_grad()
def test_code_that_needs_each_length_is_traced_only_a_few_times(traces):
    model = module_of(lambda _, x: sum(x[:, i] for i in range(x.shape[1])))
    for length in range(1, 200):
        model(example(1, 1 + length % 70))
    assert len(traces) <= 6


def test_a_call_with_too_many_operators_runs_as_python(monkeypatch):
    monkeypatch.setattr(tracer, "MOST_OPERATORS", 20)
    model = module_of(lambda _, x: sum([x] * 30))
    for _ in range(WARM_CALL):
        assert_as_plain(model, TABLE)
    assert "more than 20 operators" in flp.summary(model).program


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Report:
    values: list
    note: str


def test_results_of_every_shape():
    def forward(self, x, *, options):
        y = x * options["factor"][0]
        return (
            Pair(y, y),
            Report([x, x.max(0), None], "text"),
            {"rows": len(x), 2: x.shape, "own": self.own},
        )

    model = module_of(forward, own=types.SimpleNamespace())
    for rows in [3] * WARM_CALL + [3]:
        with torch.no_grad():
            pair, report, table = model(x := TABLE[:rows], options={"factor": [2.0]})
        assert type(pair) is Pair
        assert pair.first is pair.second
        assert_same_bits(pair.first, 2 * x)
        assert report.values[0] is x
        assert_same_bits(report.values[1].indices, x.argmax(0))
        assert table == {"rows": rows, 2: torch.Size([rows, 8]), "own": model.own}
        assert table["own"] is model.own
        assert type(table[2]) is torch.Size
    assert is_program(model)


@torch.no_grad()
def test_what_the_code_does_to_its_arguments_is_done():
    def forward(_, features, state):
        features["sum"] = features.pop("x") + state.count
        state.count += features["sum"].shape[0]
        state.last = [features["sum"]]
        return features

    model, state, total = module_of(forward), types.SimpleNamespace(count=0, last=[TABLE]), 0
    for rows in [1, 2, 3] * 5:
        features = {"x": TABLE[:rows]}
        assert model(features, state) is features
        assert features.keys() == {"sum"}
        assert_same_bits(state.last[0], TABLE[:rows] + total)
        total += rows
        assert state.count == total
    assert is_program(model)


def test_arguments_that_are_one_tensor_or_other_constants():
    model = module_of(lambda _, a, b, f: f(a) if a is b else a - b)
    other = TABLE.flip(0)
    for arguments in [
        (TABLE, TABLE, torch.neg),
        (TABLE, other, torch.neg),
        (TABLE, TABLE, torch.abs),
    ] * 2:
        warm(model, *arguments)


def test_an_argument_that_is_a_weight_or_needs_gradients():
    def forward(self, x):
        return x * (2 if x is self.own else 3 if x.requires_grad else 4)

    model = module_of(forward, own=TABLE.clone())
    warm(model, TABLE)
    assert_as_plain(model, model.own)
    warm(model, TABLE.clone().requires_grad_())


def test_an_integer_attribute_of_any_size():
    model = module_of(lambda _, request: request.x * (request.key % 7))
    for key in (1, 2**63 + 5):
        warm(model, types.SimpleNamespace(x=TABLE, key=key))


def factor_or_zeros(x):
    try:
        return torch.linalg.cholesky(x)
    except RuntimeError:
        return torch.zeros_like(x)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (factor_or_zeros, "catches an operator's error"),
        (lambda x: x * (2 if type(x) is torch.Tensor else 3), "another result"),
        (lambda x: (x + 1).requires_grad_(), "another result"),
        (lambda x: collections.deque([x]), "deque"),
        (lambda x: x * x.nbytes, "x.nbytes"),
    ],
)
def test_what_a_trace_would_get_wrong_runs_as_python(step, reason):
    model = module_of(lambda _, x: step(x))
    for _ in range(WARM_CALL):
        assert_as_plain(model, -torch.eye(2))
    assert reason in flp.summary(model).program
    assert_as_plain(model, torch.eye(2))


def test_the_sign_of_a_zero_that_is_read():
    model = module_of(lambda _, x: torch.ones(1) * math.copysign(1, x[0].item()))
    for zero in (-0.0, 0.0):
        warm(model, torch.tensor([zero]))


@torch.no_grad()
def test_a_write_to_an_argument_happens_once():
    model, x = module_of(lambda _, x: x.add_(1) * 2), torch.zeros(3)
    for call in range(1, 20):
        assert model(x).tolist() == [2 * call] * 3
    assert "writes to an argument" in flp.summary(model).program


@pytest.mark.parametrize("bad_call", range(1, 8))
@torch.no_grad()
def test_bad_input_gets_the_codes_own_error_and_costs_no_program(bad_call):
    model = flp.fuse(nn.Sequential(nn.Embedding(5, 8), nn.GELU()))
    for call in range(1, WARM_CALL + 1):
        if call == bad_call:
            with pytest.raises(IndexError, match="index out of range"):
                model(torch.tensor([7]))
        else:
            model(torch.tensor([3]))
    assert is_program(model)


def test_results_do_not_share_memory_with_later_calls():
    model = flp.optimize(
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Unflatten(1, (4, 8)))
    )
    first = warm(model, x := torch.randn(5, 32))
    kept = first.clone()
    warm(model, -x)
    assert_same_bits(first, kept)


def test_gradients_and_other_modes_run_as_python():
    model, x = flp.fuse(nn.Sequential(nn.Linear(8, 8), nn.GELU())), TABLE.clone()
    warm(model.requires_grad_(False), x)
    for _ in range(WARM_CALL):
        model(x)
    assert is_program(model)
    assert model(x.clone().requires_grad_()).requires_grad
    model[0].bias.requires_grad_()
    assert model(x).requires_grad
    assert "gradients" in flp.summary(model).program
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert model(x).dtype == torch.bfloat16
        assert_same_bits(torch.vmap(model)(x[None])[0], model(x))
        assert torch.func.jvp(model, (x,), (x,))[1].any()
    with torch.inference_mode():
        assert warm(model, x).is_inference()
    assert not warm(model, x).is_inference()


def test_a_defaultdict_keeps_its_factory_on_the_way_in_and_out():
    def forward(self, x, given):
        made = collections.defaultdict(list)
        made["x"].append(x + given["missing"])
        return made

    model, x = module_of(forward), torch.randn(3)
    for factory in (*[int] * WARM_CALL, lambda: 5, int):
        given = collections.defaultdict(factory)
        result = model(x, given)
        assert (result.default_factory, [*given]) == (list, ["missing"])
        assert_same_bits(result["x"][0], x + factory())
    assert is_program(model)


def test_a_product_with_a_packed_weights_transpose():
    layer = flp.convert(torch.nn.Linear(32, 40))
    model = module_of(lambda self, x: x @ self.layer.weight.T, layer=layer)
    warm(model, torch.randn(3, 32))
    model.layer.weight = torch.nn.Parameter(torch.randn(40, 32))
    warm(model, torch.randn(5, 32))
    with torch.no_grad():
        model.layer.weight.T[3].zero_()
    warm(model, torch.randn(5, 32))
