"""What every converted model has to come through with its bits."""

import copy
import pickle

import torch
from helpers import assert_same_bits
from torch.utils._pytree import tree_leaves

import torch_fakelowp as flp


def assert_same_results(actual, expected):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if ours is not None or theirs is not None:
            assert_same_bits(ours, theirs)


@torch.no_grad()
def check_storage(original, converted, args, folder):
    expected = converted(*args)
    flp.save(converted, folder / "file")
    emptied = copy.deepcopy(converted)
    for tensor in emptied.state_dict().values():
        tensor.zero_()
    emptied.load_state_dict(converted.state_dict())
    skeleton = copy.deepcopy(original).to("meta")
    loaded = (flp.load(each, folder / "file") for each in (original, skeleton))
    for each in (*loaded, emptied, pickle.loads(pickle.dumps(converted))):
        assert_same_results(each(*args), expected)
    restored = flp.to_float(converted)
    assert repr(restored) == repr(original)
    assert list(restored.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(restored(*args), original(*args), atol=0.2, rtol=0.2)


@torch.no_grad()
def check_graphs(converted, args, folder):
    expected = converted(*args)
    torch.jit.script(converted).save(folder / "scripted.pt")
    torch.compiler.reset()
    versions = [
        torch.jit.load(folder / "scripted.pt"),
        torch.jit.trace(converted, args),
        torch.compile(converted, fullgraph=True, backend="aot_eager"),
        torch.export.export(converted, args).module(),
    ]
    for each in versions:
        assert_same_results(each(*args), expected)
