"""Guesses a transformers model's inputs from its signature and config."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_fakelowp.analysis.distance import float_tensors


def _size(config: Any, names: str, default: int) -> int:
    """The first of these fields that the config or one of its parts has."""
    parts = [getattr(config, name, None) for name in ("vision_config", "audio_config")]
    for part in (*parts, config):
        for name in names.split():
            value = getattr(part, name, None)
            value = value[0] if isinstance(value, (list, tuple)) else value
            if type(value) is int:
                return value
    return default


def candidate_inputs(model: Any) -> Iterator[dict[str, Tensor]]:
    """With every kind of input that ``forward`` names, and then with fewer."""
    config, names = model.config, inspect.signature(model.forward).parameters
    tokens = torch.tensor([[5, 17, 9, 8, 23, 11, 6, 12]])
    side, channels = _size(config, "image_size", 64), _size(config, "num_channels", 3)
    frames, bins = _size(config, "num_frames", 2), _size(config, "num_mel_bins", 80)
    text = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    media: list[dict[str, tuple[int, ...]]] = [
        {"pixel_values": (1, channels, side, side)},
        {"pixel_values": (1, frames, channels, side, side)},
        {"input_values": (1, 4000)},
        {"input_values": (1, 1, 4000)},
        {"input_values": (1, _size(config, "max_length", 64), bins)},
        {"input_features": (1, bins, 2 * _size(config, "max_source_positions", 32))},
        {"input_features": (1, 64, _size(config, "feature_projection_input_dim", bins))},
        {"past_values": (1, _size(config, "context_length", 64), 1)},
    ]
    shapes = [shape for shape in media if shape.keys() <= names.keys()]
    randoms = [{name: torch.randn(size) for name, size in shape.items()} for shape in shapes]
    has_text = "input_ids" in names
    decoder = {"decoder_input_ids": tokens} if "decoder_input_ids" in names else {}
    for inputs in [text | other for other in [*randoms, {}] if has_text] + randoms:
        yield inputs | decoder


@torch.no_grad()
def outputs_of(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """All the model's floating-point outputs, as one vector."""
    torch.manual_seed(0)  # some models draw random numbers even in eval mode
    outputs = model(**copy.deepcopy(inputs))
    return torch.cat([tensor.flatten().float() for tensor in float_tensors(outputs)])
