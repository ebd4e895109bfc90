"""A program never stands for code that would now do something else, or that has effects."""

import collections
import contextvars
import datetime
import functools
import gc
import itertools
import logging
import operator
import os
import random
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import WARM_CALL, assert_as_plain, is_program, module_of, warm
from torch import nn

import torch_fakelowp as flp

X = torch.linspace(-2, 2, 24).view(3, 8)


class Slotted:
    __slots__ = ("value",)


def places():
    """Where code can read a number: for each, an expression and a statement that sets it to v."""
    return {
        "attribute": ("self.number", "self.number = v"),
        "config": ("self.config.inner.value", "self.config.inner.value = v"),
        "replaced config": ("self.other.value", "self.other = Space(value=v)"),
        "class attribute": ("self.shared", "type(self).shared = v"),
        "base class": ("self.inherited", "Base.inherited = v"),
        "shadowing": ("self.shadowed", "self.shadowed = v"),
        "global": ("NUMBER", "globals()['NUMBER'] = v"),
        "list": ("self.items[0][1]", "self.items[0][1] = v"),
        "dict": ("TABLE['key']", "TABLE['key'] = v"),
        "set": ("max(self.members)", "self.members.clear(); self.members.add(v)"),
        "deque": ("self.queue[-1]", "self.queue.append(v)"),
        "order": (
            "next(iter(self.ordered.values()))",
            "self.ordered.move_to_end(next(iter(self.ordered)))",
        ),
        "slot": ("self.slotted.value", "self.slotted.value = v"),
        "computed name": ("getattr(self, 'part_' + str(1)).value", "self.part_1.value = v"),
        "stored name": ("getattr(self, self.key).deep[0]", "self.named.deep[0] = v"),
        "dotted name": ("attrgetter('far.away.value')(self)", "self.far.away.value = v"),
        "tensor's attribute": ("getattr(self.gain, 'scale', 1)", "self.gain.scale = v"),
        "function's attribute": ("getattr(with_default, 'scale', 1)", "with_default.scale = v"),
        "passed module": ("(lambda m: m.passed)(library)", "library.passed = v"),
        "missing global": ("getattr(library, 'extra', 1)", "library.extra = v"),
        "constant": ("torch.tensor([self.single])", "self.single.fill_(v)"),
        "flag": ("self.matrix.requires_grad", "self.matrix.requires_grad ^= True"),
        "layout": ("self.matrix.is_contiguous()", "self.matrix.data = self.matrix.data.T"),
        "missing attribute": ("getattr(self, 'optional', 1)", "self.optional = v"),
        "method": ("self.method()", "type(self).method = lambda _, v=v: v"),
        "own method": ("self.shadowed_method()", "self.shadowed_method = lambda v=v: v"),
        "property": ("self.computed", "type(self).computed = property(lambda _, v=v: v)"),
        "function": ("function()", "globals()['function'] = lambda v=v: v"),
        "default": ("with_default()", "with_default.__defaults__ = (v,)"),
        "code": ("recoded()", "recoded.__code__ = eval(f'lambda: {v}').__code__"),
        "closure": ("enclosed()", "enclosed.__closure__[0].cell_contents = v"),
        "partial": ("bound()", "bound.keywords['value'] = v"),
        "module": ("library.value", "library.value = v"),
        "module attribute": ("self.library.other", "library.other = v"),
        "environment": (
            "float(os.environ['FAKELOWP_TEST'])",
            "os.environ['FAKELOWP_TEST'] = str(v)",
        ),
        "context": ("CONTEXT.get()", "CONTEXT.set(v)"),
        "thread": ("LOCAL.value", "LOCAL.value = v"),
        "write": ("self.gain", "self.gain.fill_(v)"),
        "data": ("self.gain", "self.gain.data = torch.full([8][: int(v) % 2], float(v))"),
        "numpy write": ("self.gain", "self.gain.numpy()[...] = v"),
        "tensor": ("self.gain", "self.gain = torch.tensor(float(v))"),
        "item": ("self.gain.sum().item()", "self.gain.fill_(v)"),
        "listed": ("self.steps.tolist()[0]", "self.steps.fill_(v)"),
        "child": ("self.child(x)", "self.child = nn.Hardtanh(-abs(v) / 9, 1).eval()"),
        "hook": ("self.child(x)", "self.child.register_forward_hook(lambda m, a, y, v=v: y + v)"),
        "training": ("self.child.training", "self.child.train(not self.child.training)"),
        "threads": (
            "torch.get_num_threads()",
            "torch.set_num_threads(3 - min(torch.get_num_threads(), 2))",
        ),
    }


def build(names):
    """A module whose forward reads these places, and the globals of its code."""
    space, library = types.SimpleNamespace, types.ModuleType("library")
    library.value = library.other = library.passed = 1
    base = type("Base", (nn.Module,), {"inherited": 1, "shadowed": 1})
    scope = {"torch": torch, "nn": nn, "os": os, "Space": space, "Base": base, "library": library}
    scope |= {"NUMBER": 1, "TABLE": {"key": 1}, "LOCAL": threading.local()}
    scope |= {"CONTEXT": contextvars.ContextVar("test", default=1), "function": lambda: 1}
    scope |= {"with_default": lambda v=1: v, "recoded": lambda: 1}
    scope |= {
        "enclosed": (lambda v: lambda: v)(1),
        "bound": functools.partial(lambda value: value, value=1),
    }
    scope["LOCAL"].value, scope["attrgetter"] = 1, operator.attrgetter
    steps = "".join(f"\n    x = (x * {places()[name][0]}).sin() + x" for name in names)
    exec(f"def forward(self, x):{steps}\n    return x", scope)
    members = {"shared": 1, "method": lambda _: 1, "shadowed_method": lambda _: 1, "computed": 1}
    self = scope["self"] = type("Reader", (base,), members | {"forward": scope["forward"]})()
    self.number, self.config, self.other = 1, space(inner=space(value=1)), space(value=1)
    self.items, self.members, self.queue = [[0, 1]], {1}, collections.deque([1])
    self.ordered, self.part_1 = collections.OrderedDict(a=1, b=2, c=3), space(value=1)
    self.slotted, self.library, self.child = Slotted(), library, nn.Identity()
    self.key, self.named, self.far = "named", space(deep=[1]), space(away=space(value=1))
    self.slotted.value, self.gain, self.single = 1, torch.tensor(1.0), torch.tensor(1.0)
    self.steps, self.matrix = torch.ones(2, dtype=torch.int64), torch.ones(2, 2)
    return flp.fuse(self.eval(), inplace=True), scope


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("FAKELOWP_TEST", "1")


@pytest.mark.parametrize("name", places())
def test_a_change_takes_effect_on_the_next_call(name):
    model, scope = build([name])
    for _ in range(WARM_CALL):
        before = assert_as_plain(model, X)
    assert is_program(model) or name == "listed"
    exec(places()[name][1], scope, {"v": 3})
    assert not torch.equal(assert_as_plain(model, X), before)


@settings(max_examples=40)
@given(st.lists(st.sampled_from(sorted(places())), min_size=1, max_size=5), st.randoms())
def test_random_modules_under_random_changes(names, randomness):
    model, scope = build(names)
    for _ in range(4):
        for _ in range(randomness.choice([1, 3, 4, 7])):
            assert_as_plain(model, X[: randomness.randint(1, 3)])
        exec(
            places()[randomness.choice(names)][1],
            scope,
            {"v": randomness.choice([1, 1.0, 2, -3, 0])},
        )
    assert_as_plain(model, X)


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (1, True), (0.0, -0.0)])
def test_an_equal_value_is_a_change_too(old, new):
    model = module_of(lambda self, x: x.new_ones(1, dtype=torch.bool) * self.factor, factor=old)
    warm(model, X)
    model.factor = new
    assert_as_plain(model, X)


def test_a_patched_function_of_torch(monkeypatch):
    model = module_of(lambda _, x: F.gelu(x).relu())
    for owner, name in ((F, "gelu"), (torch.Tensor, "relu")):
        before = warm(model, X)
        monkeypatch.setattr(owner, name, lambda x: -x, raising=False)
        assert not torch.equal(assert_as_plain(model, X), before)


CALLS = ROWS = 0


def count_globally(_):
    global CALLS
    CALLS += 1
    return CALLS


def count_in_place(self):
    self.total += 1
    return self.total.clone()


def count_in_data(self):
    self.total.data = self.total.data + 1
    return self.total


def count_in_gradient(self):
    self.total.grad = torch.ones(()) + (self.total.grad or 0)
    return self.total.grad


@pytest.mark.parametrize(
    "step",
    [
        count_globally,
        count_in_data,
        count_in_gradient,
        count_in_place,
        lambda self: setattr(self, "count", self.count + 1) or self.count,
        lambda self: self.seen.append(1) or len(self.seen),
        lambda self: next(self.counter),
    ],
)
@torch.no_grad()
def test_code_that_counts_its_calls_counts_each_once(step):
    state = {"count": 0, "seen": [], "counter": itertools.count(), "total": torch.zeros(())}
    model = module_of(lambda self, x: x * 0 + step(self), **state)
    counts = [model(X)[0, 0].item() for _ in range(40)]
    assert np.diff(counts).tolist() == [1] * 39
    assert not is_program(model)


@pytest.mark.parametrize(
    "draw",
    [
        lambda _: random.random(),
        lambda _: np.random.rand(),
        lambda _: time.perf_counter_ns() % 2**20,
        lambda _: datetime.datetime.now().microsecond,
        lambda self: self.generator.random(),
    ],
)
@torch.no_grad()
def test_code_that_draws_pythons_random_numbers_goes_on_drawing(draw):
    model = module_of(lambda self, x: x * draw(self), generator=np.random.default_rng(0))
    assert len({model(X)[0, 0].item() for _ in range(30)}) > 25


@torch.no_grad()
def test_torchs_random_numbers_are_drawn_as_by_the_code():
    model = module_of(lambda _, x: F.dropout(x + torch.rand_like(x)) * (2 if x.sum() > 1 else 3))
    for call, x in enumerate([X] * 8 + [X + 1, X]):  # the guard fails after the draws
        torch.manual_seed(call)
        with flp.exact():
            expected, state = type(model).forward(model, x), torch.get_rng_state()
        torch.manual_seed(call)
        assert_same_bits(model(x), expected)
        assert torch.equal(torch.get_rng_state(), state)
    assert is_program(model)


@torch.no_grad()
def test_a_trace_that_fails_draws_and_counts_nothing():
    layers = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8))
    outcomes = []
    for model in (flp.fuse(layers.eval()).train(), layers.train()):
        torch.manual_seed(0)
        for _ in range(WARM_CALL):
            model(X)
        outcomes.append((torch.rand(()).item(), model[1].num_batches_tracked.item()))
    assert outcomes[0] == outcomes[1]


@torch.no_grad()
def test_code_that_prints_warns_or_logs_does_so_each_time(capsys, caplog):
    sayings = (print, warnings.warn, logging.getLogger(__name__).warning)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for say in sayings:
            model = module_of(lambda _, x, say=say: say(f"{x.shape}") or x + 1)
            for _ in range(20):
                model(X)
    assert capsys.readouterr().out == "torch.Size([3, 8])\n" * 20
    assert len(warned) == len(caplog.records) == 20


@pytest.mark.parametrize("first_call", range(1, 8))
@torch.no_grad()
def test_an_effect_on_a_rare_branch_happens_once_whenever_it_comes(first_call):
    def forward(self, x):
        if x.sum() > 1:
            self.rare += 1
            self.last = x.add_(0)
        return x + 1

    model = module_of(forward, rare=0)
    for call in range(1, 12):
        assert_same_bits(model(X + (call >= first_call)), X + (call >= first_call) + 1)
    assert model.rare == 12 - first_call
    assert type(model.last) is torch.Tensor


@torch.no_grad()
def test_a_size_that_the_code_keeps_is_a_plain_number():
    def forward(self, x):
        global ROWS
        self.rows = self.listed[0] = ROWS = x.shape[0]
        return x + 1

    model = module_of(forward, listed=[0])
    for rows in [3] * WARM_CALL + [2]:
        model(X[:rows])
        assert [(type(n), n) for n in (model.rows, model.listed[0], ROWS)] == [(int, rows)] * 3


def test_a_replaced_weight_is_freed_whichever_kind_of_call_follows():
    model = module_of(lambda self, x: x * self.gain, gain=torch.ones(8))
    warm(model, X)
    old, model.gain = weakref.ref(model.gain), torch.ones(8)
    warm(model, X[0])
    gc.collect()
    assert old() is None


@torch.no_grad()
def test_code_that_goes_through_numpy_runs_as_python_and_its_children_as_programs():
    child = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    model = module_of(lambda self, x: torch.from_numpy(self.child(x).numpy() * 2), child=child)
    for _ in range(2 * WARM_CALL):
        model(X)
    assert "numpy" in flp.summary(model).program
    assert is_program(model.child)
    assert_as_plain(model, X + 1)


@torch.no_grad()
def test_a_hook_that_collects_runs_until_it_is_removed():
    model, seen = flp.fuse(nn.Sequential(nn.Linear(8, 8), nn.GELU())), []
    warm(model, X)
    for register in (
        model[0].register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        with register(lambda module, _, y: seen.append(y) if module is model[0] else None):
            for _ in range(WARM_CALL):
                model(X)
        assert [type(y) for y in seen] == [torch.Tensor] * WARM_CALL
        seen.clear()
    for _ in range(4 * WARM_CALL):
        model(X)
    assert is_program(model)
