"""Hugging Face models: tiny random ones, and with FAKELOWP_PRETRAINED=1 the real ones too."""

import os

import pytest
import torch
from helpers import assert_same_bits, count_our_calls, relative_error

import torch_fakelowp as flp

transformers = pytest.importorskip("transformers")

TOKENS = torch.tensor([[5, 17, 42, 8, 23, 11]])
MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "DistilBertForSequenceClassification",
        {"dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2},
    ),
    "distilbert/distilgpt2": ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 2, "n_head": 2}),
    "google-t5/t5-small": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2},
    ),
    "openai/whisper-tiny": (
        "WhisperForConditionalGeneration",
        {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20},
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (
        "LlamaForCausalLM",
        {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        },
    ),
}


def build(name, pretrained=False):
    class_name, sizes = MODELS[name]
    model_type = getattr(transformers, class_name)
    if pretrained:
        if not os.environ.get("FAKELOWP_PRETRAINED"):
            pytest.skip("set FAKELOWP_PRETRAINED=1 to download and test pretrained models")
        return model_type.from_pretrained(name, dtype=torch.float32)
    return model_type(model_type.config_class(**sizes, initializer_range=0.1)).eval()


def inputs_for(config):
    inputs = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}
    if config.model_type == "whisper":
        return inputs | {"input_features": torch.randn(1, 80, 2 * config.max_source_positions)}
    return inputs | {"input_ids": TOKENS}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pretrained", [False, True], ids=["tiny", "pretrained"])
@torch.no_grad()
def test_convert_save_and_load_on_the_meta_device(name, pretrained, tmp_path):
    model = build(name, pretrained)
    inputs, converted = inputs_for(model.config), flp.convert(model)
    logits = converted(**inputs).logits
    assert relative_error(logits, model(**inputs).logits) < 0.15

    layers = flp.summary(converted).layers
    assert [layer.name for layer in layers if not layer.converted] in (
        [],
        ["lm_head"],
        ["proj_out"],
    )
    assert count_our_calls(lambda: converted(**inputs)) == sum(layer.converted for layer in layers)

    flp.save(converted, tmp_path / "model")
    with torch.device("meta"):
        architecture = type(model)(model.config)
    loaded = flp.load(architecture, tmp_path / "model")
    assert_same_bits(loaded(**inputs).logits, logits)
    if model.can_generate() and not model.config.is_encoder_decoder:
        options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
        assert torch.equal(
            loaded.generate(TOKENS, **options), converted.generate(TOKENS, **options)
        )


@torch.no_grad()
def test_t5_compiles_although_it_reads_weight_dtype():
    model = flp.convert(build("google-t5/t5-small")).encoder
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same_bits(compiled(TOKENS)[0], model(TOKENS)[0])


def test_prune_masks_have_the_shape_of_a_conv1d_weight():
    model = build("distilbert/distilgpt2")
    masks = flp.prune(model, 0.5)
    assert "lm_head" not in masks
    for name, mask in masks.items():
        assert torch.equal(model.get_submodule(name).weight != 0, mask)
        assert torch.equal(mask[::4], mask[3::4])


def test_a_float_checkpoint_loads_into_layers_that_were_conv1d():
    model = build("distilbert/distilgpt2")
    converted = flp.convert(build("distilbert/distilgpt2"))
    converted.load_state_dict(model.state_dict())
    assert_same_bits(converted(TOKENS).logits, flp.convert(model)(TOKENS).logits)


@torch.no_grad()
def test_compare_gives_each_model_its_own_cache():
    model = build("HuggingFaceTB/SmolLM2-135M-Instruct")
    cache = model(TOKENS).past_key_values
    report = flp.compare(
        model, flp.convert(model, flp.FloatConfig()), TOKENS[:, :1], past_key_values=cache
    )
    assert report.relative_error < 1e-5
    assert cache.get_seq_length() == 6
