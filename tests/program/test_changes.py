"""Whatever is done to a real model after it has become a program takes effect."""

import copy
from functools import wraps

import pytest
import torch
from families import every_family, inputs_for, output_of, tiny
from helpers import assert_same_bits, relative_error
from programs import assert_as_plain, is_program, plainly, warm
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


def load_other_weights(block):
    block.load_state_dict({n: -x if "norm" in n else x for n, x in block.state_dict().items()})


@pytest.mark.parametrize(
    "change",
    [
        add_hook,
        add_pre_hook,
        replace_forward,
        replace_function,
        wrap_layer,
        subclass_part,
        rescale,
        replace_norm_weight,
        write_weight,
        load_other_weights,
    ],
)
def test_a_change_takes_effect_and_is_traced_in_its_turn(change):
    model = tiny("llama")
    before, fast = output_of(model, TOKENS), flp.optimize(model)
    warm(fast, TOKENS)
    for each in (model, fast):
        change(each.model.layers[0])
    expected = output_of(model, TOKENS)
    assert (
        relative_error(output_of(fast, TOKENS), expected) < 0.05 < relative_error(before, expected)
    )
    warm(fast, TOKENS)


def test_training_mode_and_casts():
    fast = flp.optimize(tiny("bert"))
    warm(fast, TOKENS)
    fast.bert.encoder.layer[1].output.dropout.train()
    assert not torch.equal(output_of(fast, TOKENS), output_of(fast, TOKENS))
    warm(fast.eval(), TOKENS)
    assert warm(fast.bfloat16(), TOKENS)[0].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "name", ["LlamaMLP", "LlamaDecoderLayer", "LlamaAttention", "LlamaRMSNorm", "rotate_half"]
)
def test_a_patched_class_or_function_is_noticed(monkeypatch, name):
    model = tiny("llama")
    fast = flp.optimize(model)
    warm(fast, TOKENS)
    owner, name = (modeling, name) if name.islower() else (getattr(modeling, name), "forward")
    original = getattr(owner, name)

    @wraps(original)
    def patched(*args, **kwargs):
        y = original(*args, **kwargs)
        return (-y[0], None) if isinstance(y, tuple) else -y

    monkeypatch.setattr(owner, name, patched)
    assert relative_error(assert_as_plain(fast, TOKENS)[0], output_of(model, TOKENS)) < 0.05
    warm(fast, TOKENS)


def test_a_config_field_and_an_argument_take_effect():
    fast = flp.optimize(tiny("bert"))
    before = warm(fast, TOKENS)
    assert not torch.equal(warm(fast, TOKENS, is_causal=True)[0], before[0])
    fast.config.output_hidden_states = True
    assert len(assert_as_plain(fast, TOKENS).hidden_states) == 3


def test_cross_attention():
    model, memory = tiny("gpt2", add_cross_attention=True), inputs_for("torch")
    outputs = [
        call(m, TOKENS, encoder_hidden_states=memory)[0]
        for call, m in ((warm, flp.optimize(model)), (plainly, model))
    ]
    assert relative_error(*outputs) < 0.04


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "vit"])
@torch.no_grad()
def test_hidden_states_and_attention_weights(family):
    model, x = tiny(family), inputs_for(family)
    fast = flp.optimize(model)
    states = [m(x, output_hidden_states=True).hidden_states for m in (fast, model)]
    assert relative_error(*map(torch.stack, states)) < 0.04
    warm(fast, x, output_hidden_states=True)
    for each in (fast, model):
        each.set_attn_implementation("eager")
    weights = [m(x, output_attentions=True).attentions for m in (fast, model)]
    assert relative_error(*map(torch.stack, weights)) < 0.04
    warm(fast, x, output_attentions=True)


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


def test_an_adapter_trains_and_can_be_turned_off():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        target_modules=["q_proj"], layers_to_transform=[1], init_lora_weights=False
    )
    fast = flp.optimize(tiny("llama"))
    before = warm(fast, TOKENS)[0]
    adapted = peft.get_peft_model(fast, config).eval()
    assert relative_error(output_of(adapted, TOKENS), before) > 0.01
    for _ in range(20):
        assert_as_plain(adapted, TOKENS)
    assert is_program(fast)
    with adapted.disable_adapter():
        assert_same_bits(output_of(adapted, TOKENS), before)
    adapted(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad.abs().sum() > 0 for p in adapted.parameters() if p.requires_grad)


def test_autocast():
    model = tiny("llama")
    fast = flp.optimize(model)
    with torch.autocast("cpu"):
        actual, expected = output_of(fast, TOKENS), output_of(model, TOKENS)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 0.05


def test_a_copy_runs_its_own_weights():
    fast = flp.optimize(tiny("llama"))
    expected, copied = warm(fast, TOKENS)[0], copy.deepcopy(fast)
    write_weight(fast.model.layers[0])
    assert_same_bits(warm(copied, TOKENS)[0], expected)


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
