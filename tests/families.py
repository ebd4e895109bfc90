"""A tiny model of each of the commonest families."""

import inspect

import pytest
import torch
from torch import nn

import torch_fakelowp as flp

VOCABULARY = 90
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT = _SIZES | {"vocab_size": VOCABULARY}
_GROUPED = _TEXT | {"num_key_value_heads": 2}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
ENCODERS = {
    "bert": ("BertForMaskedLM", _TEXT),
    "roberta": ("RobertaForMaskedLM", _TEXT),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"dim": 64, "hidden_dim": 104, "n_layers": 2, "n_heads": 4, "vocab_size": VOCABULARY},
    ),
}
DECODERS = {
    "llama": ("LlamaForCausalLM", _GROUPED | {"tie_word_embeddings": True}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 5}),
    "qwen2": ("Qwen2ForCausalLM", _GROUPED),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED | {"head_dim": 24}),
    "gpt2": (
        "GPT2LMHeadModel",
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY} | _TOKENS,
    ),
}
TRANSFORMERS = (
    ENCODERS
    | DECODERS
    | {"vit": ("ViTForImageClassification", _SIZES | {"image_size": 16, "patch_size": 4})}
)
FAMILIES = [*TRANSFORMERS, "torch"]

every_family = pytest.mark.parametrize("family", FAMILIES)
every_decoder = pytest.mark.parametrize("family", DECODERS)


def torch_encoder(**options):
    options = {"activation": "gelu", "batch_first": True} | options
    layer = nn.TransformerEncoderLayer(64, 4, 104, **options)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(64), enable_nested_tensor=False)


def exact_noise(shape, seed):
    """torch's own random floats can differ by CPU. The sum of two draws is roughly bell-shaped."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-1000, 1000, (2, *shape), generator=generator).sum(0) / 1024


@torch.no_grad()
def with_exact_weights(model):
    """In eval mode, with biases and norms that matter."""
    for seed, (name, parameter) in enumerate(model.named_parameters()):
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        parameter.copy_(exact_noise(parameter.shape, seed) / 8 + is_gain)
    return model.eval()


def tiny(family, **options):
    if family == "torch":
        return with_exact_weights(torch_encoder(**options))
    transformers = pytest.importorskip("transformers")
    model_type = getattr(transformers, TRANSFORMERS[family][0])
    config = model_type.config_class(**TRANSFORMERS[family][1] | options)
    return with_exact_weights(model_type(config))


def inputs_for(family, batch=2, length=9):
    if family == "vit":
        return exact_noise((batch, 3, 16, 16), 0)
    if family == "torch":
        return exact_noise((batch, length, 64), 0)
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0))


def output_of(model, *args, **kwargs):
    with torch.no_grad():
        result = model(*args, **kwargs)
    return result if isinstance(result, torch.Tensor) else result[0]


def with_cache(cache):
    """The keyword argument, under the name that this transformers has for it."""
    names = inspect.signature(pytest.importorskip("transformers").LlamaModel.forward).parameters
    return {"cache" if "cache" in names else "past_key_values": cache}


def reasons_of(model, role):
    return [module.reason for module in flp.summary(model).modules if module.role == role]


def tiny_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return transformers.ResNetForImageClassification(config).eval()
