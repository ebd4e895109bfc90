import copy
import pickle

import pytest
import torch
from families import output_of
from helpers import assert_same_bits, error_of, every_config, relative_error

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("torch_fakelowp.hf")

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
DBRX = {"d_model": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 50}
DBRX["attn_config"] = {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4}
DBRX["ffn_config"] = {
    "hidden_size": 32,
    "ffn_hidden_size": 40,
    "moe_num_experts": 4,
    "moe_top_k": 2,
}
# One for each way in which transformers stores its experts.
MODELS = {
    "Mixtral": SIZES | {"num_local_experts": 4},
    "GptOss": SIZES | {"num_local_experts": 4, "head_dim": 16},
    "Llama4": SIZES | {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 40},
    "JetMoe": {k: v for k, v in SIZES.items() if k != "num_attention_heads"} | {"kv_channels": 8},
    "Dbrx": DBRX,
}
X = torch.randint(1, 50, (2, 7), generator=torch.Generator().manual_seed(0))


def mixture(name="Mixtral"):
    model_type = getattr(transformers, f"{name}ForCausalLM")
    model = model_type(model_type.config_class(**MODELS[name])).eval()
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, 0.15)
    return model


def experts_of(model):
    return model.model.layers[0].mlp.experts


def routing(tokens=9):
    return torch.randn(tokens, 32), torch.rand(tokens, 4).argsort(1)[:, :2], torch.rand(tokens, 2)


@pytest.mark.parametrize("name", MODELS)
def test_each_layout_converts_and_comes_back(name, tmp_path):
    model = mixture(name)
    packed = flp.convert(model, flp.FloatConfig(), kinds="all")
    assert relative_error(output_of(packed, X), output_of(model, X)) < 1e-5
    restored = flp.to_float(packed)
    assert [type(m) for m in restored.modules()] == [type(m) for m in model.modules()]
    torch.testing.assert_close(
        dict(restored.state_dict()), dict(model.state_dict()), rtol=0, atol=0
    )

    fast, other = flp.optimize(model), flp.convert(mixture(name), flp.FloatConfig(), kinds="all")
    assert flp.summary(fast).converted_share > 0.95
    other.load_state_dict(model.state_dict())
    assert_same_bits(output_of(other, X), output_of(packed, X))
    fast.save_pretrained(tmp_path / "fast")
    model.save_pretrained(tmp_path / "float")
    flp.save(fast, tmp_path / "file")
    for back in (
        model.from_pretrained(tmp_path / "fast"),
        model.from_pretrained(tmp_path / "float", quantization_config=hf.QuantizationConfig()),
        flp.load(model, tmp_path / "file"),
        pickle.loads(pickle.dumps(fast)),
    ):
        assert_same_bits(output_of(back, X), output_of(fast, X))
        assert flp.summary(back).layers == flp.summary(fast).layers


@every_config
@pytest.mark.filterwarnings("ignore:.*mostly dense")
def test_every_scheme_serves_a_bare_module_of_experts(config):
    experts, (x, chosen, shares) = experts_of(mixture()), routing()
    converted = flp.convert(experts, config, kinds=["experts"])
    y = output_of(converted, x, top_k_weights=shares, top_k_index=chosen)
    limit = {"int4": 0.25, "tensor_core": 0.1}.get(config.scheme, 0.04)
    assert relative_error(y, output_of(experts, x, chosen, shares)) < limit


def test_a_token_gets_the_same_bits_alone_with_a_hook_and_with_a_gradient():
    experts, (x, chosen, shares) = flp.optimize(experts_of(mixture())), routing(60)
    y = output_of(experts, x, chosen, shares)
    assert_same_bits(output_of(experts, x[5:6], chosen[5:6], shares[5:6]), y[5:6])
    assert_same_bits(experts(x.clone().requires_grad_(), chosen, shares), y)
    seen = []
    experts.gate_up.register_forward_hook(lambda _, __, result: seen.append(result.shape))
    assert_same_bits(output_of(experts, x, chosen, shares), y)
    assert seen == [(60, 2, 80)]


def test_gradients_reach_the_router_and_the_biases():
    model = mixture("GptOss")
    packed = flp.convert(model, flp.FloatConfig(), kinds=["experts"])
    for each in (model, packed):
        each(X, labels=X).loss.backward()
    ours, theirs = packed.model.layers[0].mlp, model.model.layers[0].mlp
    torch.testing.assert_close(ours.router.weight.grad, theirs.router.weight.grad)
    torch.testing.assert_close(
        ours.experts.down.bias.grad, theirs.experts.down_proj_bias.grad.flatten()
    )


def test_routers_stay_float():
    model = mixture("Llama4")

    def router_of(converted):
        return next(layer for layer in flp.summary(converted).layers if "router" in layer.name)

    assert router_of(flp.optimize(model)).config == flp.FloatConfig()
    assert "a router" in router_of(flp.convert(model, kinds="all")).reason
    assert router_of(
        flp.convert(model, kinds="all", include=["*", router_of(model).name])
    ).converted


def test_experts_are_left_unless_they_are_asked_for():
    model = mixture()
    with pytest.warns(UserWarning, match='experts, which kinds="all" or optimize would convert'):
        assert type(experts_of(flp.convert(model))) is type(experts_of(model))
    excluded = flp.optimize(model, exclude="*.experts")
    assert type(experts_of(excluded)) is type(experts_of(model))
    assert [layer.reason for layer in flp.summary(excluded).layers if "experts" in layer.name] == [
        "excluded"
    ] * 2


def test_one_of_two_layers_can_be_left(tmp_path):
    model = mixture("GptOss")
    half = flp.convert(model, flp.FloatConfig(), kinds="all", exclude="*.experts.down")
    assert relative_error(output_of(half, X), output_of(model, X)) < 1e-5
    half.save_pretrained(tmp_path)
    assert_same_bits(output_of(model.from_pretrained(tmp_path), X), output_of(half, X))


def test_a_subclass_with_its_own_forward_is_left():
    model = mixture()
    stock = type(experts_of(model))
    experts_of(model).__class__ = type(
        "Doubled", (stock,), {"forward": lambda *a: 2 * stock.forward(*a)}
    )
    with pytest.warns(UserWarning, match="a subclass with its own forward|weight bytes in float"):
        packed = flp.convert(model, flp.FloatConfig(), kinds="all")
    assert relative_error(output_of(packed, X), output_of(model, X)) < 1e-5


def test_a_bad_weight_changes_nothing():
    model = mixture()
    experts_of(model).down_proj.data[1, 2, 3] = torch.nan
    before = repr(model), list(model.state_dict())
    assert "experts.down" in error_of(flp.optimize, model, inplace=True)
    assert (repr(model), list(model.state_dict())) == before


def test_a_folder_with_only_packed_experts_is_refused(tmp_path):
    converted = flp.convert(mixture(), kinds=["experts"])
    assert "would load random ones" in error_of(converted.save_pretrained, tmp_path)


def test_four_bits_and_compare():
    model = mixture()
    report = flp.compare(model, flp.optimize(copy.deepcopy(model), bits=4, inplace=True), X)
    errors = [layer.relative_error for layer in report.layers if "experts" in layer.name]
    assert len(errors) == 2
    assert all(0.03 < error < 0.15 for error in errors)


def test_tracing_compiling_and_exporting_keep_the_routing_dynamic():
    experts, first, second = flp.optimize(experts_of(mixture())), routing(), routing()
    with torch.no_grad():
        for form in (
            torch.jit.trace(experts, first),
            torch.compile(experts, backend="aot_eager", fullgraph=True),
            torch.export.export(experts, first).module(),
        ):
            assert_same_bits(form(*second), experts(*second))


def test_lora_leaves_packed_experts_and_adapted_experts_are_left():
    peft = pytest.importorskip("peft")
    targets = peft.LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"])
    assert (
        output_of(peft.get_peft_model(flp.optimize(mixture("GptOss")), targets), X).isfinite().all()
    )
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    adapted = peft.get_peft_model(
        mixture(), peft.LoraConfig(**options, init_lora_weights=False)
    ).eval()
    with pytest.warns(UserWarning, match="merge it first|weight bytes in float"):
        packed = flp.convert(adapted, flp.FloatConfig(), kinds="all")
    assert relative_error(output_of(packed, X), output_of(adapted, X)) < 1e-5


def test_calibration_ignores_padding_that_reaches_the_experts():
    model, mask = mixture(), (torch.arange(7) < 4).expand(2, -1).long()
    states = [
        flp.optimize(
            model, bits=4, calibration=[{"input_ids": ids, "attention_mask": mask}]
        ).state_dict()
        for ids in (X, X.where(mask > 0, 7))
    ]
    torch.testing.assert_close(*states)


def test_experts_without_a_gate():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    sizes = {"hidden_size": 32, "moe_intermediate_size": 40, "n_routed_experts": 4}
    experts, inputs = NemotronHExperts(transformers.NemotronHConfig(**sizes)), routing()
    for weight in experts.parameters():
        weight.data.normal_()
    packed = flp.convert(experts, flp.FloatConfig(), kinds="all")
    assert relative_error(output_of(packed, *inputs), output_of(experts, *inputs)) < 1e-5
