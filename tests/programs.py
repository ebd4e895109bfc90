"""Helpers for the tests of programs."""

from collections import Counter

import torch
from helpers import assert_same_bits
from torch import nn
from torch.utils._pytree import tree_leaves

import torch_fakelowp as flp
from torch_fakelowp.program.calls import as_python

WARM_CALL = 10


def module_of(forward, **members):
    """A fused module of a class of its own."""
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(module, name, member)
    return flp.fuse(module.eval(), inplace=True)


def is_program(model):
    return flp.summary(model).program.endswith("as a program")


@torch.no_grad()
def plainly(model, *args, **kwargs):
    with as_python():
        return model(*args, **kwargs)


@torch.no_grad()
def assert_as_plain(model, *args, **kwargs):
    """One call."""
    expected, actual = plainly(model, *args, **kwargs), model(*args, **kwargs)
    assert type(actual) is type(expected)
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(a, (torch.Tensor, int, float)):
            assert_same_bits(a, b)
    return actual


def warm(model, *args, **kwargs):
    """Calls the model until a program runs, and checks each call."""
    for _ in range(2 * WARM_CALL):
        result = assert_as_plain(model, *args, **kwargs)
        if is_program(model):
            return result
    raise AssertionError(flp.summary(model).program)


@torch.no_grad()
def operators_of(model, *args, **kwargs):
    """How often its program calls each, leaving out the operators within others."""
    warm(model, *args, **kwargs)
    with torch.profiler.profile() as profile:
        model(*args, **kwargs)
    assert is_program(model)
    names = (e.name for e in profile.events() if not e.cpu_parent or "::" not in e.cpu_parent.name)
    return Counter(name.removeprefix("fakelowp::") for name in names)
