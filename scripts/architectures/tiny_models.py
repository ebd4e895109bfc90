"""Builds a tiny random model of a transformers architecture, with inputs that it accepts."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from .inputs import candidate_inputs, outputs_of

MOST_PARAMETERS = 40_000_000
# The first of these heads that an architecture has is used.
TASKS = """
    IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC
    AUDIO_CLASSIFICATION IMAGE_CLASSIFICATION VIDEO_CLASSIFICATION OBJECT_DETECTION
    SEMANTIC_SEGMENTATION DEPTH_ESTIMATION SEQUENCE_CLASSIFICATION QUESTION_ANSWERING
""".split()

# The most that a config's field may be, by a pattern for its name. The first match counts.
_DEPTHS = {
    r"(.*_)?(num_hidden_layers|n_layers?|num_layers|depth|(en|de)coder_layers)": 2,
    r"num_(en|de)coder_layers|num_blocks": 2,
}
_WIDTHS = {
    r"(.*_)?(num_attention_heads|n_heads?|num_heads|attention_heads|num_key_value_heads)": 2,
    r"(.*_)?(v_head_dim|qk_nope_head_dim|qk_rope_head_dim|lora_rank)": 16,
    r"(.*_)?(head_dim|d_kv|d_head|kv_channels|head_size)": 32,
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|emb_dim|hidden_dim|embedding_size)|dim": 64,
    r"(.*_)?(intermediate_size|d_ff|ffn_dim|n_inner|d_inner|mlp_dim|intermediate_size_mlp)": 96,
    r"(.*_)?(num_experts|num_local_experts|n_routed_experts)": 4,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"max_position_embeddings": 2048,
}
_VOCABULARY = {r"(.*_)?vocab_size(_per_layer_input)?": 512, r".*_token_(id|index)": 3}
# Ever milder, since some architectures tie their sizes together in ways that these patterns break.
_SHRINKINGS = [
    _DEPTHS | _WIDTHS | _VOCABULARY,
    _WIDTHS | _VOCABULARY,
    _DEPTHS | _WIDTHS,
    _DEPTHS | _VOCABULARY,
    _DEPTHS,
    {},
]


@dataclass
class TinyModel:
    model: Any
    inputs: dict[str, Any]


def architectures() -> list[str]:
    return sorted(filter(_classes_of, transformers.CONFIG_MAPPING.keys()))


def _classes_of(architecture: str) -> list[str]:
    mappings = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS] + ["MODEL_MAPPING_NAMES"]
    found = (getattr(modeling_auto, mapping).get(architecture) for mapping in mappings)
    return list(dict.fromkeys(n if isinstance(n, str) else n[0] for n in found if n))


def _shrunk(config: Any, limits: dict[str, int]) -> Any:
    """A new config, so that its class works out the fields that follow from the changed ones."""
    changes = {}
    for name in inspect.signature(type(config)).parameters:
        value = vars(config).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, limits).to_dict()
        elif type(value) is int:
            limit = next((n for pattern, n in limits.items() if re.fullmatch(pattern, name)), value)
            changes |= {name: limit} if value > limit else {}
    return type(config)(**changes)


def _keep_signal(module: torch.nn.Module) -> None:
    """With transformers' small initial weights, deep convolutions fade into subnormal numbers."""
    if type(module) is torch.nn.Conv2d:
        torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")


def _break_ties(model: Any) -> Any:
    """A router of zeros leaves the choice of experts to ties, which torch does not define."""
    for name, weight in model.named_parameters():
        if "router" in name and weight.dim() == 2 and not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    return model


def _models(architecture: str) -> Iterator[Any]:
    for class_name in _classes_of(architecture):
        for limits in _SHRINKINGS:
            with suppress(Exception):
                model_type = getattr(transformers, class_name)
                config = _shrunk(model_type.config_class(), limits)
                with torch.device("meta"):
                    size = model_type(config).num_parameters()
                if size <= MOST_PARAMETERS:
                    torch.manual_seed(0)
                    yield _break_ties(model_type(config).apply(_keep_signal).eval())


def tiny_model(architecture: str) -> TinyModel | None:
    """``None`` if no attempt gives a float model that runs."""
    for model in _models(architecture):
        for inputs in candidate_inputs(model):
            with suppress(Exception):
                outputs = outputs_of(model, inputs)
                if outputs.isfinite().any() and not outputs.isnan().any():
                    return TinyModel(model, inputs)
    return None
