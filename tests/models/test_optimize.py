"""What `optimize` chooses, and that its result is still a model like any other."""

import copy
import io

import pytest
import torch
from families import (
    TRANSFORMERS,
    VOCABULARY,
    every_family,
    inputs_for,
    output_of,
    tiny,
)
from helpers import assert_same_bits, error_of, relative_error, run_python
from programs import warm
from torch import nn

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("torch_fakelowp.hf")
every_transformer = pytest.mark.parametrize("family", TRANSFORMERS)


def test_summary_gives_each_choice():
    model = transformers.BertForSequenceClassification(tiny("bert").config).eval()
    summary = flp.summary(flp.optimize(model, exclude=["*.layer.1.output", "*.pooler"]))
    layers = {layer.name.removeprefix("bert."): layer for layer in summary.layers}
    assert layers["embeddings.word_embeddings"].config == flp.Int8Config(rotate=True)
    assert layers["embeddings.position_embeddings"].reason.startswith("a small table")
    assert layers["pooler.dense"].reason == "excluded"
    assert layers["classifier"].config == flp.FloatConfig()
    text = str(summary)
    assert "float: a side is under 32" in text


def test_layers_that_read_one_input_share_its_rotation():
    block = flp.optimize(tiny("llama")).model.layers[0]
    factors = {
        name: flp.native.description.factors_of(m.packed)
        for name, m in block.named_modules()
        if hasattr(m, "packed")
    }
    assert torch.equal(factors["self_attn.q_proj"], factors["self_attn.v_proj"])
    assert torch.equal(factors["mlp.gate_proj"], factors["mlp.up_proj"])
    assert not torch.equal(factors["self_attn.q_proj"], factors["mlp.up_proj"])


def test_bad_arguments_leave_the_model_as_it_was():
    model = tiny("llama")
    before = repr(model)
    assert "bits is 3, expected 8 or 4" in error_of(flp.optimize, model, bits=3, inplace=True)
    assert "use none" in error_of(
        flp.optimize, model, calibration=[inputs_for("llama")], inplace=True
    )
    assert "matches no module" in error_of(flp.optimize, model, exclude="nothing", inplace=True)
    assert "optimize found no layer" in error_of(flp.optimize, nn.ReLU())
    model.model.layers[1].self_attn.k_proj.weight.data[0, 0] = torch.nan
    assert "layers.1.self_attn.k_proj" in error_of(flp.optimize, model, inplace=True)
    assert repr(model) == before
    assert not flp.summary(model).modules


@every_family
def test_in_place_and_to_float(family):
    model, x = tiny(family), inputs_for(family)
    original, fast = copy.deepcopy(model), flp.optimize(model)
    assert_same_bits(output_of(model, x), output_of(original, x))
    assert flp.optimize(model, inplace=True) is model
    assert_same_bits(output_of(model, x), output_of(fast, x))
    restored = flp.to_float(fast)
    assert [type(m) for m in restored.modules()] == [type(m) for m in original.modules()]
    assert [vars(m).keys() for m in restored.modules()] == [
        vars(m).keys() for m in original.modules()
    ]
    assert restored.state_dict().keys() == original.state_dict().keys()
    assert len([*restored.parameters()]) == len([*original.parameters()])
    assert relative_error(output_of(restored, x), output_of(original, x)) < 0.03


@every_family
def test_files_pickles_and_state_dicts(family, tmp_path):
    model, x = tiny(family), inputs_for(family)
    fast = flp.optimize(model)
    flp.save(fast, tmp_path / "file")
    torch.save(fast, buffer := io.BytesIO())
    buffer.seek(0)
    other = tiny(family)
    for parameter in other.parameters():
        parameter.data.normal_()
    other = flp.optimize(other)
    other.load_state_dict(fast.state_dict())
    for back in (
        flp.load(model.to("meta"), tmp_path / "file"),
        torch.load(buffer, weights_only=False),
        other,
    ):
        assert_same_bits(output_of(back, x), output_of(fast, x))
        assert str(flp.summary(back)) == str(flp.summary(fast))


def test_a_pickle_opens_in_a_new_process(tmp_path):
    fast, x = flp.optimize(tiny("qwen3")), inputs_for("qwen3")
    torch.save((fast, x, output_of(fast, x)), tmp_path / "pickle")
    code = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False); print(m(x).logits.equal(y))"
    assert run_python(code, tmp_path / "pickle").stdout == "True\n"


@every_transformer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_folders_and_optimizing_while_loading(family, dtype, tmp_path, monkeypatch):
    model_type, x = type(tiny(family)), inputs_for(family)
    tiny(family).to(dtype).save_pretrained(tmp_path / "float")
    fast = flp.optimize(model_type.from_pretrained(tmp_path / "float"))
    fast.save_pretrained(tmp_path / "fast")

    # By the time that the loader has finished, no float weight of a block is left.
    sizes = []
    finish = hf.converting.FloatFolder.finish

    def measure_and_finish(self, model):
        sizes.extend(
            p.untyped_storage().nbytes() / p.nbytes
            for p in model.parameters()
            if 104 in p.shape[-2:] and p.dim() == 2
        )
        finish(self, model)

    monkeypatch.setattr(hf.converting.FloatFolder, "finish", measure_and_finish)
    while_loading = model_type.from_pretrained(
        tmp_path / "float", quantization_config=hf.QuantizationConfig(bits=8)
    )
    assert max(sizes, default=0) < 0.02
    while_loading.save_pretrained(tmp_path / "again")
    for back in (
        while_loading,
        *(model_type.from_pretrained(tmp_path / name) for name in ("fast", "again")),
    ):
        assert_same_bits(output_of(back, x), output_of(fast, x))
        assert str(flp.summary(back)) == str(flp.summary(fast))


def test_another_head_than_the_folders(tmp_path):
    tiny("bert").save_pretrained(tmp_path / "float")
    fast, x = flp.optimize(tiny("bert")), inputs_for("bert")
    fast.save_pretrained(tmp_path / "fast")
    config = hf.QuantizationConfig(bits=8)
    for back in (
        transformers.AutoModel.from_pretrained(tmp_path / "fast"),
        transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "float", quantization_config=config
        ).bert,
    ):
        assert_same_bits(output_of(back, x), output_of(fast.bert, x))
        warm(back, x)
    assert "bits is 5" in error_of(hf.QuantizationConfig, bits=5)
    assert "and not bit" in error_of(hf.QuantizationConfig, bit=8)


@pytest.mark.parametrize("family", ["llama", "qwen2", "bert"])
def test_resizing_the_vocabulary(family, tmp_path):
    fast, x = flp.optimize(tiny(family)), inputs_for(family)
    before, layers = output_of(fast, x), len(flp.summary(fast).layers)
    assert fast.resize_token_embeddings() is fast.get_input_embeddings()
    assert_same_bits(output_of(fast, x), before)
    assert fast.resize_token_embeddings(VOCABULARY + 7).num_embeddings == VOCABULARY + 7
    after = output_of(fast, x)
    assert relative_error(after[..., :VOCABULARY], before) < 0.015
    assert (len(flp.summary(fast).layers), after.shape[-1]) == (layers, VOCABULARY + 7)
    is_shared = fast.get_input_embeddings().packed is fast.get_output_embeddings().packed
    assert is_shared == fast.config.tie_word_embeddings
    fast.save_pretrained(tmp_path)
    assert_same_bits(output_of(type(fast).from_pretrained(tmp_path), x), after)


@every_family
def test_compare(family):
    model, x = tiny(family), inputs_for(family)
    fast = flp.optimize(model)
    report = flp.compare(model, fast, x)
    assert len(report.layers) == sum(layer.converted for layer in flp.summary(fast).layers)
    assert all(layer.calls == 1 and layer.relative_error < 0.02 for layer in report.layers)
    assert all(layer.relative_error > 0.001 for layer in report.layers if "int8" in layer.scheme)


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.options = {"use_cache": False} if hasattr(model, "generate") else {}

    def forward(self, x):
        y = self.model(x, **self.options)
        return y if isinstance(y, torch.Tensor) else y.logits


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "vit", "torch"])
@pytest.mark.parametrize("way", ["trace", "compile", "export"])
@pytest.mark.filterwarnings("ignore")
def test_graphs_are_fused_and_have_the_same_bits(family, way):
    fast, x = FirstOutput(flp.optimize(tiny(family))).eval(), inputs_for(family)
    expected = output_of(fast, x)
    with torch.set_grad_enabled(way == "trace"):
        if way == "trace":
            torch.jit.save(torch.jit.trace(fast, x), buffer := io.BytesIO())
            graph = torch.jit.load(io.BytesIO(buffer.getvalue()))
        elif way == "compile":
            torch.compiler.reset()
            graph = torch.compile(fast, backend="aot_eager", fullgraph=True)
        else:
            graph = torch.export.export(fast, (x,)).module()
        assert_same_bits(output_of(graph, x), expected)
    with torch.profiler.profile() as profile:
        output_of(graph, x)
    fused = sum(event.name == "fakelowp::fused_linear" for event in profile.events())
    assert 6 <= fused <= 9 or way == "compile"
    is_alone = [event.name == "fakelowp::rotated_int8_linear" for event in profile.events()]
    assert sum(is_alone) <= 1 or way == "compile"  # no layer is computed twice
    assert_same_bits(output_of(fast, x), expected)


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("way", ["trace", "export"])
@torch.no_grad()
def test_a_graph_takes_other_sizes(family, way):
    fast, x = FirstOutput(flp.optimize(tiny(family))).eval(), inputs_for(family)
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=500)}
    if way == "trace":
        graph = torch.jit.trace(fast, x)
    else:
        graph = torch.export.export(fast, (x,), dynamic_shapes=[sizes]).module()
    for other in (inputs_for(family, 3, 30), inputs_for(family, 2, 2)):
        assert_same_bits(graph(other), fast(other))


def test_scripting():
    stem = [nn.Conv2d(3, 64, 4, 4), nn.Flatten(2), nn.Linear(16, 64), nn.Tanh(), nn.RMSNorm(64)]
    model = nn.Sequential(*stem, tiny("torch"), nn.GELU("tanh"), nn.SiLU()).eval()
    fast, x = flp.optimize(model), inputs_for("vit")
    assert relative_error(output_of(fast, x), output_of(model, x)) < 0.04
    assert_same_bits(output_of(torch.jit.script(fast), x), output_of(fast, x))


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_other_models_get_layers_tables_and_attention(name):
    sizes = {"vocab_size": 60, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
    if name == "t5":
        config = transformers.T5Config(**sizes, d_kv=16, d_ff=64, num_layers=1, num_heads=4)
        model, x = transformers.T5ForConditionalGeneration(config), torch.randint(60, (2, 7))
    else:
        sizes |= {
            f"{side}_{size}": count
            for side in ("encoder", "decoder")
            for size, count in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
        }
        config = transformers.WhisperConfig(
            **sizes, max_source_positions=10, bos_token_id=1, eos_token_id=2
        )
        model, x = transformers.WhisperForConditionalGeneration(config), torch.randn(2, 80, 20)
    fast, options = flp.optimize(model.eval()), {"decoder_input_ids": torch.randint(60, (2, 5))}
    with torch.profiler.profile() as profile:
        y = output_of(fast, x, **options)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert (counts["fakelowp::integer_attention"], counts["fakelowp::embedding"] > 0) == (3, True)
    assert fast.get_output_embeddings().packed is fast.get_decoder().embed_tokens.packed
    assert relative_error(y, output_of(model, x, **options)) < 0.04


def test_a_function_that_two_models_share_changes_in_only_one():
    gelu = nn.GELU()
    first, second = (nn.Sequential(nn.Linear(32, 32), gelu, gelu) for _ in range(2))
    flp.optimize(first, inplace=True)
    assert first[1] is first[2]
    x = torch.randn(99)
    assert_same_bits(first[1](x), torch.ops.fakelowp.apply_function(x, "gelu"))
    assert_same_bits(second[1](x), nn.functional.gelu(x))


def test_a_model_with_no_float_weight_left(tmp_path):
    config = transformers.OlmoConfig(**TRANSFORMERS["llama"][1], eos_token_id=2)
    fast, x = flp.optimize(transformers.OlmoForCausalLM(config).eval()), inputs_for("llama")
    assert not any(parameter.requires_grad for parameter in fast.parameters())
    assert (fast.dtype, fast.device.type) == (torch.float32, "cpu")
    fast.save_pretrained(tmp_path)
    back = type(fast).from_pretrained(tmp_path)
    assert torch.equal(*(model.generate(x, max_new_tokens=3) for model in (fast, back)))


def test_a_write_that_changes_nothing_keeps_the_bits():
    layer = flp.optimize(nn.Linear(64, 64))
    before = layer.packed.clone()
    layer.weight.div_(1)
    assert torch.equal(layer.packed, before)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_a_tied_head_that_the_folder_lacks_shares_its_table(family, tmp_path):
    fast = flp.optimize(tiny(family))
    fast.base_model.save_pretrained(tmp_path)
    back, x = type(fast).from_pretrained(tmp_path), inputs_for(family)
    assert back.get_output_embeddings().packed is back.get_input_embeddings().packed
    if family == "bert":  # the rest of its head is new
        assert not back.get_output_embeddings().bias.any()
    else:
        assert_same_bits(output_of(back, x), output_of(fast, x))


@pytest.mark.parametrize("change", [0, 0.01])
def test_a_stored_head_is_tied_while_loading_only_if_it_is_equal(change, tmp_path):
    model, x = tiny("llama"), inputs_for("llama")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[5] *= 1 - change
    model.save_pretrained(tmp_path)
    back = type(model).from_pretrained(tmp_path, quantization_config=hf.QuantizationConfig(bits=8))
    assert (back.lm_head.packed is back.model.embed_tokens.packed) == (change == 0)
    assert_same_bits(
        output_of(back, x), output_of(flp.optimize(type(model).from_pretrained(tmp_path)), x)
    )


def test_wide_layers_that_are_tied_while_loading(tmp_path):
    class Shared(transformers.BertModel):
        def post_init(self):
            first, second = (f"encoder.layer.{i}.output.dense.weight" for i in range(2))
            self._tied_weights_keys = {second: first}
            super().post_init()

    model, x = Shared(tiny("bert", intermediate_size=512).config).eval(), inputs_for("bert")
    model.save_pretrained(tmp_path)
    back = Shared.from_pretrained(tmp_path, quantization_config=hf.QuantizationConfig(bits=8))
    first, second = (layer.output.dense for layer in back.encoder.layer)
    assert first.packed is second.packed
    assert_same_bits(output_of(back, x), output_of(flp.optimize(model), x))


def test_a_head_of_another_size_while_loading(tmp_path):
    tiny("vit", num_labels=3).save_pretrained(tmp_path)
    load = transformers.ViTForImageClassification.from_pretrained
    options = {"num_labels": 5, "quantization_config": hf.QuantizationConfig(bits=8)}
    assert "ignore_mismatched_sizes" in error_of(load, tmp_path, **options)
    back = load(tmp_path, ignore_mismatched_sizes=True, **options)
    assert output_of(back, inputs_for("vit")).shape == (2, 5)


def test_prompt_tuning():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned, x = peft.get_peft_model(flp.optimize(tiny("llama")), config), inputs_for("llama")
    tuned(input_ids=x, labels=x).loss.backward()
    assert [p.grad.any() for p in tuned.parameters() if p.requires_grad] == [True]


def test_a_patch_convolution_behaves_as_torchs():
    layer, x = nn.Conv2d(3, 8, 4, 4), inputs_for("vit").requires_grad_()
    fast = flp.optimize(layer)
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
    assert "expected 3 channels" in error_of(fast, x[:, :2])
    gradients = [torch.autograd.grad(f(x).sum(), x) for f in (torch.jit.trace(fast, x), layer)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_without_a_weight_checks_its_width(norm):
    fast = flp.fuse(norm(8, elementwise_affine=False))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        fast(torch.ones(2, 9))


@torch.no_grad()
def test_an_exported_step_that_is_fused_away_can_still_be_a_result():
    class Both(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(32, 64), torch.nn.Linear(64, 32)

        def forward(self, x):
            hidden = self.up(x).relu()
            return self.down(hidden) + x, hidden

    fast, x = flp.fuse(flp.convert(Both(), flp.Int8Config())), torch.randn(5, 32)
    shapes = [{0: torch.export.Dim("rows")}]
    graph = torch.export.export(torch.nn.Sequential(fast), (x,), dynamic_shapes=shapes).module()
    for a, b in zip(graph(x[:3]), fast(x[:3]), strict=True):
        assert_same_bits(a, b)
