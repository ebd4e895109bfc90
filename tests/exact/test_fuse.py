"""A fused model enters the mode by itself, and is otherwise the model that it was."""

import copy
import gc
import inspect
import pickle
import signal
import weakref
from functools import lru_cache, partial
from types import MethodType

import pytest
import torch
from families import inputs_for, output_of, tiny
from helpers import DATA, assert_same_bits, error_of, relative_error
from journeys import check_graphs, check_storage
from own_model import INPUTS, Block, OwnModel, own_model
from test_mode import is_on
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_fakelowp as flp


def exactly(model, *args):
    with flp.exact():
        return model(*args)


def test_it_changes_no_weight_no_class_and_no_signature():
    model = own_model()
    before, fused = model(*INPUTS), flp.fuse(model)
    assert_same_bits(model(*INPUTS), before)
    assert [*map(type, fused.modules())] == [*map(type, model.modules())]
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    torch.testing.assert_close(fused.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same_bits(fused(*INPUTS), exactly(model, *INPUTS))
    assert 0 < relative_error(fused(*INPUTS), before) < 1e-5
    assert_same_bits(flp.to_float(fused)(*INPUTS), before)
    assert flp.fuse(model, inplace=True) is model


def test_every_way_of_calling_it_or_a_part():
    model, x = own_model(), torch.randn(3, 48)
    expected, fused = exactly(model, *INPUTS), flp.fuse(flp.fuse(model))
    assert_same_bits(fused.forward(*INPUTS), expected)
    assert_same_bits(flp.fuse(model).forward(*INPUTS), expected)
    assert_same_bits(MethodType(fused.forward.__func__, fused)(*INPUTS), expected)
    assert_same_bits(torch.func.functional_call(fused, model.state_dict(), INPUTS), expected)
    assert_same_bits(fused.blocks[1].norm(x), exactly(model.blocks[1].norm, x))
    assert_same_bits(fused.head(x), exactly(model.head, x))


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_runs_itself(copied):
    fused = flp.fuse(own_model())
    expected, other = fused(*INPUTS), copied(fused)
    other.scale = 2.0
    assert_same_bits(other(*INPUTS), 2 * expected)
    assert_same_bits(fused(*INPUTS), expected)


def test_a_dropped_model_is_freed_at_once():
    fused = flp.fuse(own_model())
    fused(*INPUTS)
    gc.disable()
    try:
        weight = weakref.ref(fused.blocks[0].temperature)
        del fused
        assert weight() is None
    finally:
        gc.enable()


def halved(module, *args):
    return OwnModel.forward(module, *args) / 2


def test_a_forward_of_its_own_stays_and_a_patched_class_takes_effect(monkeypatch):
    model = own_model()
    expected = exactly(model, *INPUTS)
    model.forward = partial(halved, model)
    fused = pickle.loads(pickle.dumps(flp.fuse(model)))
    assert_same_bits(fused(*INPUTS), expected / 2)
    assert flp.to_float(fused).forward.func is halved
    monkeypatch.setattr(Block, "forward", lambda _, x, _mask: x)
    assert_same_bits(fused(*INPUTS), exactly(model, *INPUTS))


def test_fusing_again_mends_a_forward_that_was_replaced():
    fused = flp.fuse(own_model())
    expected, ours = fused(*INPUTS), fused.forward
    for replacement in (lambda *args: ours(*args), MethodType(OwnModel.forward, fused)):
        fused.forward = replacement
        assert "fuse it again" in flp.summary(fused).exactness
        assert_same_bits(flp.fuse(fused, inplace=True)(*INPUTS), expected)


def test_accelerate_leaves_it_exact():
    accelerate = pytest.importorskip("accelerate")
    fused = flp.fuse(own_model())
    expected = fused(*INPUTS)
    accelerate.hooks.add_hook_to_module(fused, accelerate.hooks.ModelHook())
    assert_same_bits(copy.deepcopy(fused)(*INPUTS), expected)
    accelerate.hooks.remove_hook_from_module(fused)
    # This is how it prepares a model for mixed precision.
    fused._original_forward = fused.forward
    fused.forward = MethodType(torch.autocast("cpu")(fused.forward.__func__), fused)
    unwrapped = accelerate.utils.extract_model_from_parallel(fused, keep_fp32_wrapper=False)
    assert_same_bits(unwrapped(*INPUTS), expected)


def test_a_module_of_fx():
    model, x = torch.fx.symbolic_trace(own_model().blocks[0].norm), torch.randn(9, 48)
    fused = flp.fuse(model)
    for each in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same_bits(each(x), exactly(model, x))


@pytest.mark.parametrize("forward", [torch.erf, staticmethod(lambda x: x.erf())])
def test_a_forward_that_is_no_method(forward):
    model, x = type("Function", (nn.Module,), {"forward": forward})(), torch.randn(99)
    assert_same_bits(flp.fuse(model)(x), exactly(model, x))


class Cached(nn.Module):
    @staticmethod
    @lru_cache
    def table(count):
        return (torch.arange(count) / 7).tanh()

    def forward(self, x):
        return x * self.table(len(x))


def test_a_cache_of_its_class_is_not_shared_with_the_float_model():
    model, x = Cached(), torch.ones(99)
    before = model(x)
    assert_same_bits(flp.fuse(model)(x), exactly(torch.tanh, torch.arange(99) / 7))
    assert_same_bits(model(x), before)


class Checkpointed(nn.Module):
    def forward(self, x):
        return checkpoint(lambda y: y.topk(3).values.square(), x, use_reentrant=False)


def test_a_checkpointed_function_is_run_again_in_the_mode():
    x = torch.ones(40, requires_grad=True)
    flp.fuse(Checkpointed())(x).sum().backward()
    assert x.grad.nonzero().flatten().tolist() == [0, 1, 2]
    assert not is_on()


def test_checkpointing_changes_no_gradient_in_the_mode():
    def ranked(y):
        return nn.functional.batch_norm(y * y, None, None, training=True).sort(0).values[0].tanh()

    def gradient(call):
        x = torch.linspace(-2, 3, 240).view(30, 8).requires_grad_()
        with flp.exact():
            y = call(x).sum()
        return torch.autograd.grad(y, x)[0]

    checkpointed = gradient(lambda x: checkpoint(ranked, x, use_reentrant=False))
    assert_same_bits(checkpointed, gradient(ranked))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_never_leaves_the_mode_on():
    fused = flp.fuse(nn.Sequential(*[nn.Sequential(nn.Identity()) for _ in range(5)]))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    interrupts = 0
    try:
        for step in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + step * 1e-6)
                for _ in range(10_000):
                    fused(None)
            except KeyboardInterrupt:
                interrupts += 1
            assert not is_on()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert interrupts >= 290  # Python drops one that arrives in a finalizer


def test_it_trains():
    model = own_model()
    fused = flp.fuse(model)
    for each in (model, fused):
        each(*INPUTS)[:, 0].sum().backward()
    for ours, theirs in zip(fused.parameters(), model.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-3


def test_summary_says_whether_it_is_exact():
    fused = flp.fuse(nn.Sequential(own_model().head, nn.Dropout()).eval())
    assert "not called yet" in str(flp.summary(fused))
    fused(torch.ones(48))
    assert (flp.summary(fused).inexact, flp.summary(fused).exactness[:6]) == ([], "exact:")
    with flp.exact() as mode:
        fused.train()(torch.ones(48))
    assert flp.summary(fused).inexact == mode.inexact == ["bernoulli"]
    assert "not exact: it has run bernoulli" in str(flp.summary(fused))


@pytest.mark.parametrize("config", [None, flp.Fp16Config(), flp.SparseConfig()], ids=str)
def test_files_and_graphs(config, tmp_path):
    model = own_model()
    fused = flp.fuse(flp.convert(model, config)) if config else flp.optimize(model)
    check_storage(model, fused, INPUTS, tmp_path)
    check_graphs(fused, INPUTS, tmp_path)


def test_converting_keeps_the_mode_whichever_comes_first(tmp_path):
    for options in ({}, {"trainable": True}):
        first = flp.convert(flp.fuse(own_model()), flp.Int8Config(), **options)
        second = flp.fuse(flp.convert(own_model(), flp.Int8Config(), **options))
        for each in (second, torch.jit.script(first), torch.jit.script(second)):
            assert_same_bits(each(*INPUTS), first(*INPUTS))


def test_graphs_hold_our_operators_and_take_other_sizes():
    model = own_model()
    plain, fused = torch.jit.script(model), flp.fuse(model)
    longer = tuple(x.repeat(2, 3) for x in INPUTS)
    sizes = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2
    exported = torch.export.export(fused, INPUTS, dynamic_shapes=sizes)
    for graph in (torch.jit.script(fused), torch.jit.trace(fused, INPUTS)):
        assert "fakelowp::_exact_softmax" in str(graph.inlined_graph)
        for form in (graph, torch.jit.freeze(graph)):
            for _ in range(3):  # TorchScript optimizes after two calls
                assert_same_bits(output_of(form, *longer), fused(*longer))
    for program in (exported, exported.run_decompositions()):
        assert_same_bits(program.module()(*longer), fused(*longer))
    for unfused in (plain, torch.jit.script(model)):
        assert "fakelowp" not in str(unfused.inlined_graph)


def test_scripting_a_wrapper_leaves_the_fused_part_in_its_place():
    fused, x = flp.fuse(own_model().blocks[0].norm), torch.randn(5, 48)
    wrapper = nn.Sequential(fused, nn.ReLU())
    scripted = torch.jit.script(wrapper)
    assert wrapper[0] is fused
    assert_same_bits(scripted(x), wrapper(x))


class Breaking(nn.Module):
    def forward(self, x):
        y = x.exp()
        return y.softmax(0) if y.sum().item() > 0 else y


def test_a_graph_break_keeps_the_bits():
    fused, x = flp.fuse(nn.Sequential(nn.GELU(), Breaking(), nn.SiLU())), torch.randn(999)
    torch.compiler.reset()
    assert_same_bits(torch.compile(fused, backend="aot_eager")(x), fused(x))
    assert not is_on()


def test_a_folder_of_a_float_model(tmp_path):
    pytest.importorskip("torch_fakelowp.hf")
    fused, tokens = flp.fuse(tiny("llama")), inputs_for("llama")
    fused.save_pretrained(tmp_path)
    assert_same_bits(
        output_of(type(fused).from_pretrained(tmp_path), tokens), output_of(fused, tokens)
    )


def test_a_buffer_that_the_user_changed_is_not_computed_anew():
    model = tiny("llama")
    model.model.rotary_emb.inv_freq[-1] *= 1.001
    assert_same_bits(flp.fuse(model).model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)


def test_the_state_of_an_earlier_release_keeps_its_bits_when_it_is_stored_again():
    pytest.importorskip("transformers")
    pytest.importorskip("torch_fakelowp.hf")
    folder = DATA / "format_v2" / "models" / "gpt2"
    stored = torch.load(folder / "pickled.pt", weights_only=False)
    first, second = (
        nn.ModuleList([flp.optimize(type(stored)(stored.config).eval())]) for _ in "12"
    )
    first[0].load_state_dict(torch.load(folder / "state.pt"))
    second.load_state_dict(first.state_dict())
    tokens = torch.arange(9)[None]
    assert_same_bits(output_of(second[0], tokens), output_of(stored, tokens))


def test_bad_arguments():
    assert "attention is 'int4'" in error_of(flp.fuse, nn.GELU(), attention="int4")
    assert "fuse the model first" in error_of(flp.fuse, torch.jit.script(nn.GELU()))
    assert "nn.Module" in error_of(flp.fuse, torch.ones(2))
