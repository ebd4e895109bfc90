"""A folder is written whole or not at all, and never loads with random weights."""

import json

import pytest
import safetensors.torch
import torch
from families import output_of
from helpers import DATA, assert_same_bits, error_of, run_python, tiny_bert, tiny_llama
from torch import nn

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")
load = transformers.AutoModelForCausalLM.from_pretrained
TOKENS = torch.tensor([[5, 7, 2, 8]])


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def saved(tmp_path):
    model = flp.optimize(tiny_llama(tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    return model


def assert_loads_as(model, folder, **options):
    assert_same_bits(output_of(load(folder, **options), TOKENS), output_of(model, TOKENS))


def tiny_clip():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    text, vision = sizes | {"vocab_size": 32}, sizes | {"image_size": 8, "patch_size": 4}
    return transformers.CLIPModel(
        transformers.CLIPConfig(text_config=text, vision_config=vision)
    ).eval()


def test_without_the_import_no_flag_gives_random_weights(saved, tmp_path):
    load(tmp_path).config.save_pretrained(tmp_path)
    flp.optimize(tiny_clip()).save_pretrained(tmp_path / "clip")
    code = """
import sys, transformers as t
folder = sys.argv[1]
for cls, path, options in [
    (t.AutoModelForCausalLM, folder, {}),
    (t.LlamaModel, folder, {"config": t.AutoConfig.from_pretrained(folder)}),
    (t.CLIPTextModel, folder + "/clip", {}),
]:
    try:
        cls.from_pretrained(path, ignore_mismatched_sizes=True, **options)
    except ValueError as error:
        print("import torch_fakelowp.hf" in str(error))
"""
    result = run_python(code, tmp_path)
    assert result.stdout.split() == ["True"] * 3, result.stderr


def test_the_config_keeps_the_list_of_layers(saved, tmp_path):
    for model in (saved, load(tmp_path)):
        model.config.use_cache = False
        model.config.save_pretrained(tmp_path)
        assert_loads_as(saved, tmp_path)
        assert_loads_as(saved, tmp_path, config=model.config)
    assert_loads_as(saved, tmp_path, config=transformers.AutoConfig.from_pretrained(tmp_path))
    restored = flp.to_float(saved)
    restored.save_pretrained(tmp_path)
    assert_loads_as(restored, tmp_path, config=restored.config)


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize(
    "step", ["transformers.modeling_utils.safe_save_file", "pathlib.Path.rename"]
)
def test_a_failed_save_leaves_the_old_model(fault, step, saved, tmp_path, monkeypatch):
    before, newer, calls = files_in(tmp_path), flp.convert(tiny_llama(hidden_size=64)), []
    original = type(tmp_path).rename if "rename" in step else safetensors.torch.save_file

    def failing(*args, **kwargs):
        calls.append(None)
        if len(calls) == 2:
            raise fault
        return original(*args, **kwargs)

    monkeypatch.setattr(step, failing)
    with pytest.raises(fault):
        newer.save_pretrained(tmp_path, max_shard_size="20KB")
    assert files_in(tmp_path) == before
    assert not hasattr(newer.config, "quantization_config")


def test_a_save_replaces_the_weights_and_keeps_the_other_files(saved, tmp_path):
    (tmp_path / "tokenizer.json").write_text("mine")
    saved.save_pretrained(tmp_path, variant="old")
    for size in ("8KB", "20KB", "1GB"):
        newer = flp.optimize(tiny_llama(tie_word_embeddings=True))
        newer.save_pretrained(tmp_path, max_shard_size=size)
        assert_loads_as(newer, tmp_path)
    names = (
        "config.json generation_config.json model.old.safetensors model.safetensors tokenizer.json"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == names.split()


def test_a_float_config_cannot_load_packed_weights(saved, tmp_path):
    config = tiny_llama(tie_word_embeddings=True).config
    assert "are packed" in error_of(load, tmp_path, config=config, ignore_mismatched_sizes=True)


def test_a_saved_config_leaves_the_list_that_goes_with_the_weights(saved, tmp_path):
    loaded, plain = load(tmp_path), tiny_llama(tie_word_embeddings=True)
    loaded.model.save_pretrained(tmp_path / "body")
    plain.save_pretrained(tmp_path / "float")
    for config in (loaded.config, plain.config):
        for model, folder in ((saved, tmp_path), (plain, tmp_path / "float")):
            config.save_pretrained(folder)
            assert_loads_as(model, folder)


def test_a_save_is_refused_where_the_files_that_stay_would_not_fit(saved, tmp_path):
    before, other = files_in(tmp_path), flp.convert(tiny_llama(), flp.Int4Config())
    for model in (other, tiny_llama()):
        assert "variant" in error_of(model.save_pretrained, tmp_path, variant="new")
    assert files_in(tmp_path) == before
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "adapter" in error_of(other.save_pretrained, tmp_path)


def test_a_smaller_model_loads_from_the_folder(tmp_path):
    model = flp.optimize(tiny_bert("BertModel")[0])
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, add_pooling_layer=False)
    assert_same_bits(*(each(TOKENS).last_hidden_state.detach() for each in (loaded, model)))


def test_a_class_with_arguments_of_its_own(tmp_path):
    class Extended(transformers.LlamaForCausalLM):
        def __init__(self, config, extra=False):
            super().__init__(config)
            self.extra = nn.Linear(64, 64) if extra else None

    model = flp.convert(Extended(tiny_llama().config, extra=True).eval(), flp.Int8Config())
    model.save_pretrained(tmp_path)
    assert_same_bits(
        Extended.from_pretrained(tmp_path, extra=True).extra.packed, model.extra.packed
    )


def test_a_float_head_that_would_come_back_random_is_not_saved(tmp_path):
    model = flp.optimize(tiny_bert("BertForSequenceClassification")[0])
    model.classifier = nn.Sequential(nn.Linear(32, 2))
    assert "classifier.0" in error_of(model.save_pretrained, tmp_path)


def test_a_model_that_would_not_load_is_not_saved(saved, tmp_path):
    before = files_in(tmp_path)
    saved.extra = flp.Int8Linear(4, 4)
    assert "extra" in error_of(saved.save_pretrained, tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("change", ["add", "rename", "drop"])
def test_the_list_has_to_match_the_model(change, saved, tmp_path):
    config = json.loads((tmp_path / "config.json").read_text())
    names = config["quantization_config"]["layers"][-1]["names"]
    if change != "add":
        names.pop()
    if change != "drop":
        names.append("model.layers.0.mlp.nothing")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "config.json" in error_of(load, tmp_path, ignore_mismatched_sizes=True)


def test_a_bias_that_the_folder_lacks_is_zeros(saved, tmp_path):
    for _ in range(3):
        torch.full((32,), torch.nan)  # so that fresh memory is not zeros by chance
        assert_loads_as(saved, tmp_path, attention_bias=True, mlp_bias=True)


def test_a_tower_loads_alone(tmp_path):
    model, image = flp.optimize(tiny_clip()), torch.randn(1, 3, 8, 8)
    model.save_pretrained(tmp_path)
    for name, tower, x in [
        ("Text", model.text_model, TOKENS),
        ("Vision", model.vision_model, image),
    ]:
        for suffix in ("", "WithProjection"):
            loaded = getattr(transformers, f"CLIP{name}Model{suffix}").from_pretrained(tmp_path)
            assert_same_bits(loaded(x).last_hidden_state.detach(), output_of(tower, x))


def test_a_head_of_another_size_is_drawn_anew_only_if_that_is_asked_for(tmp_path):
    model = flp.optimize(tiny_bert("BertForSequenceClassification")[0])
    model.save_pretrained(tmp_path)
    error_of(type(model).from_pretrained, tmp_path, num_labels=5)
    loaded = type(model).from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert_same_bits(output_of(loaded.bert, TOKENS), output_of(model.bert, TOKENS))
    assert output_of(loaded, TOKENS).shape == (1, 5)
    assert loaded.classifier.weight.requires_grad
    assert 0 < loaded.classifier.weight.std() < 0.1


@pytest.fixture
def library():
    return pytest.importorskip("sentence_transformers")


def sentence_model(library, folder, *more):
    for part in tiny_bert("BertModel"):
        part.save_pretrained(folder)
    return library.SentenceTransformer(str(folder)).extend(nn.Sequential(*more)).eval()


def assert_same_vectors(first, second):
    assert_same_bits(*(model.encode(["the film is good", "bad"]) for model in (first, second)))


@pytest.mark.parametrize("function", [nn.GELU, nn.SiLU, nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("safe", [False, True])
def test_a_sentence_model_keeps_its_own_modules(function, safe, library, tmp_path):
    modules = library.sentence_transformer.modules
    more = modules.Dense(32, 32, activation_function=function()), modules.LayerNorm(32)
    fast = flp.optimize(sentence_model(library, tmp_path / "bert", *more))
    fast.save(str(tmp_path / "fast"), safe_serialization=safe, create_model_card=False)
    assert_same_vectors(library.SentenceTransformer(str(tmp_path / "fast")), fast)


def test_a_sentence_model_of_version_2_gets_its_activation_back(library):
    folder = DATA / "format_v2" / "sentence_model"
    loaded = library.SentenceTransformer(str(folder / "folder"))
    expected = safetensors.torch.load_file(folder / "outputs.safetensors")["vector"]
    vector = loaded.encode("the film is good", convert_to_tensor=True)
    torch.testing.assert_close(vector, expected, rtol=0, atol=0.01)  # torch does the pooling
    assert isinstance(loaded[2].activation_function, nn.GELU)


@pytest.mark.parametrize("config", [flp.Int8Config(), flp.Int4Config()])
def test_a_static_embedding(config, library, tmp_path):
    table = library.sentence_transformer.modules.StaticEmbedding(
        tiny_bert("BertModel")[1], embedding_dim=32
    )
    fast = flp.convert(library.SentenceTransformer(modules=[table]), config, kinds="all")
    fast.save(str(tmp_path), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path))
    assert_same_vectors(loaded, fast)
    assert loaded[0].embedding.config == config


def test_saving_an_adapter_keeps_the_weights_of_its_base(library, tmp_path):
    folder = str(tmp_path / "fast")
    flp.optimize(sentence_model(library, tmp_path / "bert")).save(folder, create_model_card=False)
    model = library.SentenceTransformer(folder)
    model.add_adapter(pytest.importorskip("peft").LoraConfig(init_lora_weights=False))
    model.save(folder, create_model_card=False)
    assert_same_vectors(library.SentenceTransformer(folder), model)


def test_a_failed_save_leaves_the_old_sentence_model(library, tmp_path, monkeypatch):
    dense = library.sentence_transformer.modules.Dense
    old, new = (
        flp.optimize(sentence_model(library, tmp_path / "bert", dense(32, 32))) for _ in range(2)
    )
    old.save(str(tmp_path / "saved"), create_model_card=False)
    before = files_in(tmp_path / "saved")
    with monkeypatch.context() as patch:
        patch.setattr(dense, "save", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            new.save(str(tmp_path / "saved"))
    assert files_in(tmp_path / "saved") == before
    new.save(str(tmp_path / "saved"), create_model_card=False)
    assert_same_vectors(library.SentenceTransformer(str(tmp_path / "saved")), new)
