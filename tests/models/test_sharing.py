"""Hugging Face's own ways to save and load, on converted models."""

import json

import pytest
import safetensors.torch
import torch
from families import tiny
from helpers import assert_same_bits, error_of, every_config, run_python, tiny_bert, tiny_llama
from torch import nn

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")
AutoModelForCausalLM = transformers.AutoModelForCausalLM
TOKENS = torch.tensor([[5, 7, 2, 8]])


@every_config
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shard", ["1GB", "8KB"])
def test_round_trip(config, tied, shard, tmp_path):
    saved = flp.convert(tiny_llama(tie_word_embeddings=tied), config, exclude="*.1.mlp.up_proj")
    saved.save_pretrained(tmp_path, max_shard_size=shard)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard == "8KB")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_bits(loaded(TOKENS).logits, saved(TOKENS).logits)
    assert {tensor.data_ptr() % 64 for tensor in loaded.state_dict().values()} == {0}
    assert flp.summary(loaded) == flp.summary(saved)
    restored = flp.to_float(loaded)
    assert (restored.lm_head.weight is restored.model.embed_tokens.weight) == tied

    loaded.save_pretrained(tmp_path / "again")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert_same_bits(again(TOKENS).logits, saved(TOKENS).logits)
    restored.save_pretrained(tmp_path / "float")
    assert "quantization_config" not in (tmp_path / "float" / "config.json").read_text()


def test_loading_makes_no_float_weight(tmp_path):
    flp.convert(tiny_llama(intermediate_size=88)).save_pretrained(tmp_path)
    with torch.profiler.profile(profile_memory=True) as profile:
        AutoModelForCausalLM.from_pretrained(tmp_path)
        torch.ones(33, 88)  # shows that the profile sees such a tensor
    sizes = {event.cpu_memory_usage for event in profile.events()}
    assert 4 * 33 * 88 in sizes
    assert 4 * 32 * 88 not in sizes


def test_a_fresh_process_needs_the_plug_in(tmp_path):
    saved = flp.convert(tiny_llama())
    saved.save_pretrained(tmp_path)
    code = """
import sys, torch, transformers
load = lambda: transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
try:
    load()
except ValueError:
    print("refused")
import torch_fakelowp.hf
print(load()(torch.tensor([[5, 7, 2, 8]])).logits[0, -1].tolist())
"""
    result = run_python(code, tmp_path)
    assert result.stdout == f"refused\n{saved(TOKENS).logits[0, -1].tolist()}\n", result.stderr


def test_the_package_alone_does_not_import_transformers():
    code = "import sys, torch_fakelowp as flp; flp.Int8Linear(1, 1); print('transformers' in sys.modules)"
    assert run_python(code).stdout == "False\n"


def test_pipeline_another_head_and_another_dtype(tmp_path):
    model, tokenizer = tiny_bert("BertForSequenceClassification")
    saved = flp.convert(model)
    saved.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = transformers.pipeline("text-classification", saved, tokenizer=tokenizer)("the film")
    assert transformers.pipeline("text-classification", str(tmp_path))("the film") == expected
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_bits(base(TOKENS)[0], saved.bert(TOKENS)[0])
    halved = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_same_bits(halved(TOKENS)[0], saved.bert.bfloat16()(TOKENS)[0])


@pytest.mark.parametrize("damage", ["flip", "drop", "options"])
def test_a_damaged_folder_is_refused(damage, tmp_path):
    flp.convert(tiny_llama()).save_pretrained(tmp_path)
    file, name = tmp_path / "model.safetensors", "model.layers.0.mlp.up_proj"
    tensors = safetensors.torch.load(file.read_bytes())
    if damage == "flip":
        tensors[f"{name}.weight"][5, 0] ^= 1
    elif damage == "drop":
        del tensors[f"{name}.weight"]
    else:
        config = json.loads((tmp_path / "config.json").read_text())
        (entry,) = (e for e in config["quantization_config"]["layers"] if name in e["names"])
        entry["config"], name = flp.FloatConfig().to_dict(), entry["names"][0]
        (tmp_path / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    assert name in error_of(AutoModelForCausalLM.from_pretrained, tmp_path)


def test_tie_weights_and_resizing():
    model = flp.convert(tiny_llama(tie_word_embeddings=True), include=["*", "lm_head"])
    table = model.get_input_embeddings().weight
    model.tie_weights()
    assert model.lm_head.weight is table
    model.resize_token_embeddings(40, mean_resizing=False)
    assert model(TOKENS).logits.shape == (1, 4, 40)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_a_square_conv1d_is_never_loaded_transposed():
    original = transformers.pytorch_utils.Conv1D(8, 8)
    layer, x = flp.convert(original, flp.FloatConfig()), torch.randn(8)
    expected = layer(x)
    for source in (layer.to_float(), original, flp.to_float(layer)):
        layer.load_state_dict(source.state_dict())
        assert_same_bits(layer(x), expected)


@pytest.fixture
def encoder(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense

    for part in tiny_bert("BertModel"):
        part.save_pretrained(tmp_path / "bert")
    return library.SentenceTransformer(str(tmp_path / "bert")).append(Dense(32, 8)).eval()


@every_config
def test_sentence_transformers(config, encoder, tmp_path):
    saved = flp.convert(encoder, config)
    saved.save(str(tmp_path / "saved"))
    loaded = type(encoder)(str(tmp_path / "saved"))
    assert_same_bits(loaded.encode("the film is good"), saved.encode("the film is good"))
    assert all(layer.converted for layer in flp.summary(loaded).layers)


def test_choose_overrides_takes_a_sentence_transformers_features(encoder):
    features = encoder.preprocess(["the film is good"])
    assert flp.choose_overrides(encoder, flp.Int8Config(), [features], max_error=0.5) == {}


def test_other_libraries_refuse_to_save_what_they_could_not_load(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    from huggingface_hub import PyTorchModelHubMixin

    class Shared(nn.Sequential, PyTorchModelHubMixin):
        pass

    for model in (diffusers.PriorTransformer(2, 4, 1, 8), Shared(nn.Linear(4, 4))):
        converted, folder = flp.convert(model), tmp_path / type(model).__name__
        assert "cannot load torch_fakelowp's" in error_of(converted.save_pretrained, folder)
        assert not folder.exists()
        flp.to_float(converted).save_pretrained(folder)
        assert list(folder.glob("*.safetensors"))


def test_a_class_that_renames_the_saved_keys_loads_them(tmp_path):
    text = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    saved = flp.convert(transformers.Qwen3_5ForConditionalGeneration(config), flp.FloatConfig())
    saved.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_bits(*(model(TOKENS, use_cache=False).logits for model in (loaded, saved)))


def test_layers_that_must_stay_float32_do(tmp_path):
    config = transformers.T5Config(vocab_size=16, d_model=32, d_ff=32, num_layers=1)
    flp.convert(transformers.T5EncoderModel(config)).save_pretrained(tmp_path)
    loaded = transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)
    dense = loaded.encoder.block[0].layer[1].DenseReluDense
    assert (dense.wi.weight.dtype, dense.wo.weight.dtype) == (torch.float16, torch.float32)


def test_a_float_model_built_from_a_packed_folders_config_saves_as_float(tmp_path):
    flp.convert(tiny_llama()).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    model.save_pretrained(tmp_path / "float")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_a_folder_that_would_load_without_us_is_not_written(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(**sizes, num_hidden_layers=1, image_size=16)
    model = flp.convert(transformers.SiglipVisionModel(config), include="*.attention.[qkv]_proj")
    assert "convert out_proj too" in error_of(model.save_pretrained, tmp_path)


def test_a_model_may_read_a_kernels_shape_as_it_initializes(tmp_path, monkeypatch):
    model, shapes = flp.optimize(tiny("vit")), set()
    model.save_pretrained(tmp_path)
    initialize = type(model).initialize_weights

    def initialize_weights(self):
        shapes.add(self.get_input_embeddings().projection.weight.shape)
        initialize(self)

    monkeypatch.setattr(type(model), "initialize_weights", initialize_weights)
    type(model).from_pretrained(tmp_path)
    assert shapes == {model.get_input_embeddings().projection.weight.shape}
