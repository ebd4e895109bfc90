"""Leaves out of a layer's input the positions that are only padding."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...layers.nested import dense

_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")
_CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn|cross")


def _mask_for(layer: str, arguments: Mapping[str, Any], is_encoder_decoder: bool) -> Any:
    has_two_sequences = is_encoder_decoder or any(name in arguments for name in _DECODER_INPUTS)
    if not (has_two_sequences and "decoder" in layer):
        return arguments.get("attention_mask")
    # Cross-attention reads both sequences, and its layers' names do not say which.
    return None if _CROSS_ATTENTION.search(layer) else arguments.get("decoder_attention_mask")


def without_padding(
    layer: str, x: Tensor, arguments: Mapping[str, Any], is_encoder_decoder: bool
) -> Tensor:
    """``arguments`` are the whole model's keyword arguments."""
    if x.is_nested:
        return dense(x)
    mask = _mask_for(layer, arguments, is_encoder_decoder)
    if not isinstance(mask, Tensor) or mask.is_floating_point() or mask.dim() == 0:
        return x
    if mask.shape == x.shape[:-1]:
        return x[mask.bool()]
    # Experts, and some other layers, get all the tokens in one dimension.
    is_flat = x.dim() > 1 and len(x) == mask.numel()
    return x[mask.bool().flatten()] if is_flat else x
