"""Fusing is never wrong: what it cannot serve runs unfused, and `summary` says why."""

import copy
import gc
import pickle
import sys
import weakref
from functools import wraps

import pytest
import torch
from families import every_family, fused_calls, inputs_for, output_of, reasons_of, tiny, with_cache
from helpers import assert_same_bits, relative_error
from torch import nn

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")
modeling = transformers.models.llama.modeling_llama
TOKENS = inputs_for("llama")


def add_hook(block):
    block.mlp.up_proj.register_forward_hook(lambda layer, args, y: 3 * y)


def add_pre_hook(block):
    block.self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"hidden_states": -kwargs["hidden_states"]}),
        with_kwargs=True,
    )


def replace_forward(block):
    block.mlp.forward = torch.neg


def replace_function(block):
    block.mlp.act_fn = nn.Sigmoid().eval()


def wrap_layer(block):
    block.mlp.down_proj = nn.Sequential(block.mlp.down_proj, nn.ReLU()).eval()


def subclass_part(block):
    class Doubled(modeling.LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    block.mlp.__class__ = Doubled


def rescale(block):
    block.self_attn.scaling = 3.0


def replace_norm_weight(block):
    block.input_layernorm.weight = nn.Parameter(-block.input_layernorm.weight)


def write_weight(block):
    with torch.no_grad():
        block.mlp.down_proj.weight.mul_(-2)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_hook, "mlp.up_proj has a hook"),
        (add_pre_hook, "self_attn has a hook"),
        (replace_forward, "mlp has had its forward replaced"),
        (replace_function, "mlp.act_fn is not a function that fusing knows"),
        (wrap_layer, "mlp.down_proj is not a plain rotated layer"),
        (subclass_part, "mlp is a Doubled, whose code is unknown"),
        (rescale, None),
        (replace_norm_weight, None),
        (write_weight, None),
    ],
)
def test_a_change_takes_effect(change, reason, when):
    model = tiny("llama")
    before, fast = output_of(model, TOKENS), flp.optimize(model)
    output_of(fast, TOKENS)
    change(model.model.layers[0])
    if when == "before":
        fast = flp.optimize(model)
    else:
        change(fast.model.layers[0])
    expected = output_of(model, TOKENS)
    assert (
        relative_error(output_of(fast, TOKENS), expected) < 0.05 < relative_error(before, expected)
    )
    assert reasons_of(fast) == [reason, None]
    assert reason is None or f"unfused: {reason}" in str(flp.summary(fast))


def test_it_fuses_again_when_the_obstacle_has_gone():
    fast = flp.optimize(tiny("bert").train())
    assert reasons_of(fast) == ["it is in training mode; call eval()"] * 2
    assert not torch.equal(output_of(fast, TOKENS), output_of(fast, TOKENS))
    fast.eval()
    for register in (
        fast.bert.encoder.layer[0].output.register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        seen = []
        with register(lambda module, *_, seen=seen: seen.append(module)):
            output_of(fast, TOKENS)
        assert fast.bert.encoder.layer[0].output in seen
        assert reasons_of(fast) == [None, None]
        assert fused_calls(lambda: output_of(fast, TOKENS)) == 2
    fast.bert.encoder.layer[1].output.dropout.train()
    assert reasons_of(fast) == [None, "output.dropout is in training mode; call eval()"]


@pytest.mark.parametrize(
    "name", ["LlamaMLP", "LlamaDecoderLayer", "LlamaAttention", "LlamaRMSNorm"]
)
def test_a_patched_class_is_noticed(monkeypatch, name):
    model = tiny("llama")
    original = getattr(modeling, name).forward

    @wraps(original)
    def forward(*args, **kwargs):
        y = original(*args, **kwargs)
        return (-y[0], None) if isinstance(y, tuple) else -y

    monkeypatch.setattr(getattr(modeling, name), "forward", forward)
    fast = flp.optimize(model)
    assert relative_error(output_of(fast, TOKENS), output_of(model, TOKENS)) < 0.05
    assert all("has had its forward replaced" in reason for reason in reasons_of(fast))


def test_the_trial_finds_what_inspection_cannot(monkeypatch):
    monkeypatch.setattr(modeling, "rotate_half", torch.neg)
    model = tiny("llama")
    fast = flp.optimize(model)
    assert reasons_of(fast) == ["on a trial input, its own code gives another result"] * 2
    assert relative_error(output_of(fast, TOKENS), output_of(model, TOKENS)) < 0.05


def test_a_subclass_of_a_block_is_left_with_a_reason(tmp_path):
    class Mine(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return -super()._ff_block(x)

    model, x = Mine(64, 4).eval(), inputs_for("torch")
    flp.save(flp.optimize(model), tmp_path / "file")
    fast = flp.load(model, tmp_path / "file")
    assert reasons_of(fast) == ["it is a Mine, whose code is unknown"]
    assert relative_error(output_of(fast, x), model(x)) < 0.03


def test_an_unknown_argument_runs_unfused():
    model = tiny("bert")
    fast = flp.optimize(model)
    assert fused_calls(lambda: output_of(fast, TOKENS, is_causal=True)) == 0
    expected = output_of(model, TOKENS, is_causal=True)
    assert relative_error(output_of(fast, TOKENS, is_causal=True), expected) < 0.04
    assert relative_error(output_of(fast, TOKENS), expected) > 0.04


def test_cross_attention():
    model, memory = tiny("gpt2", add_cross_attention=True), inputs_for("torch")
    outputs = [
        output_of(m, TOKENS, encoder_hidden_states=memory) for m in (flp.optimize(model), model)
    ]
    assert relative_error(*outputs) < 0.04


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "vit"])
@torch.no_grad()
def test_hidden_states_and_attention_weights(family):
    model, x = tiny(family), inputs_for(family)
    fast = flp.optimize(model)
    states = [m(x, output_hidden_states=True).hidden_states for m in (fast, model)]
    assert relative_error(*map(torch.stack, states)) < 0.04
    assert reasons_of(fast) == [None, None]
    assert fused_calls(lambda: fast(x, output_hidden_states=True)) == 2
    for each in (fast, model):
        each.set_attn_implementation("eager")
    weights = [m(x, output_attentions=True).attentions for m in (fast, model)]
    assert relative_error(*map(torch.stack, weights)) < 0.04
    assert (
        reasons_of(fast) == ["the model's attention implementation is 'eager', and not 'sdpa'"] * 2
    )
    fast.set_attn_implementation("sdpa")
    assert reasons_of(fast) == [None, None]
    assert fused_calls(lambda: fast(x)) == 2


@every_family
def test_input_gradients(family):
    model = tiny(family).requires_grad_(False)
    is_text = family not in ("vit", "torch")
    gradients = []
    for each in (flp.optimize(model), model):
        x = inputs_for("torch" if is_text else family).requires_grad_()
        y = each(inputs_embeds=x) if is_text else each(x)
        (y if family == "torch" else y.logits).square().sum().backward()
        gradients.append(x.grad)
    assert relative_error(*gradients) < 0.08


def test_an_adapter_trains_and_its_block_is_unfused():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj"], layers_to_transform=[1], init_lora_weights=False
    )
    fast = flp.optimize(tiny("llama"))
    before = output_of(fast, TOKENS)
    adapted = peft.get_peft_model(fast, config).eval()
    assert reasons_of(adapted) == [None, "self_attn.q_proj has an adapter"]
    assert relative_error(output_of(adapted, TOKENS), before) > 0.01
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.abs().sum() > 0 for p in adapted.parameters() if p.requires_grad)


def test_autocast():
    model = tiny("llama")
    fast = flp.optimize(model)
    with torch.autocast("cpu"):
        actual, expected = output_of(fast, TOKENS), output_of(model, TOKENS)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 0.05


@pytest.mark.parametrize("activation", ["relu", "gelu", nn.SiLU(), torch.sin])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_options_of_torchs_encoder(activation, batch_first, norm_first):
    options = {"batch_first": batch_first, "norm_first": norm_first, "bias": norm_first}
    model = tiny("torch", activation=activation, **options)
    fast, x = flp.optimize(model), inputs_for("torch", batch=9)
    causal = nn.Transformer.generate_square_subsequent_mask(9)
    padding = torch.zeros(9, 9).index_fill(1, torch.tensor([4]), -torch.inf)
    assert fused_calls(lambda: output_of(fast, x)) == (0 if activation is torch.sin else 2)
    for args in (
        (x,),
        (x[0],),
        (x, causal),
        (x, causal.isinf()),
        (x, torch.randn(36, 9, 9), padding),
    ):
        assert relative_error(output_of(fast, *args), model(*args)) < 0.04
        assert_same_bits(output_of(fast, *args), fast(*args))


def test_a_copy_runs_its_own_weights_and_a_dropped_model_is_freed_at_once():
    fast = flp.optimize(tiny("llama"))
    expected, copied = output_of(fast, TOKENS), copy.deepcopy(fast)
    write_weight(fast.model.layers[0])
    assert_same_bits(output_of(copied, TOKENS), expected)
    assert reasons_of(copied) == [None, None]
    gc.disable()
    try:
        weight = weakref.ref(copied.model.layers[0].mlp.up_proj.packed)
        del copied
        assert weight() is None
    finally:
        gc.enable()


def test_a_module_in_the_place_of_a_dropout():
    model = tiny("bert")
    model.bert.encoder.layer[0].output.dropout = nn.Hardtanh(-60, 60).eval()
    assert reasons_of(flp.optimize(model)) == ["fusing has no place for output.dropout", None]


@torch.no_grad()
def test_a_compiled_block_notices_training_mode_and_hooks():
    fast, x = flp.optimize(tiny("torch", dropout=0.5)), inputs_for("torch")
    torch.compiler.reset()
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        compiled = torch.compile(fast, backend="eager", fullgraph=True)
        before = compiled(x)
        fast.layers[0].dropout1.train()
        assert not torch.equal(compiled(x), before)
        fast.eval().layers[0].linear1.register_forward_hook(lambda layer, args, y: -y)
        assert_same_bits(compiled(x), fast(x))


def test_a_pickled_cache_is_a_plain_one():
    fast, cache = flp.optimize(tiny("llama")), transformers.DynamicCache()
    output_of(fast, TOKENS, **with_cache(cache))
    assert b"fakelowp" not in pickle.dumps(cache)
    back = pickle.loads(pickle.dumps(cache))
    for each in (cache, back):
        each.layers[0].values.zero_()
    assert_same_bits(*(output_of(fast, TOKENS, **with_cache(each)) for each in (cache, back)))


def test_the_blocks_of_transformers_4_are_left(monkeypatch):
    model = tiny("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    assert reasons_of(flp.optimize(model)) == ["it needs transformers 5"] * 2
