"""Gives integer attention to models that cap their scores, as Gemma 2 does.

torch's attention has no cap, so transformers runs these under "eager". They get an implementation
of ours instead. It takes eager's masks, and so can pass any unusual call on to the model's code.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from ..conversion.fusing import ON_SETTING_ATTENTION
from ..layers.attention_interface import attend_with_integers
from ..layers.emulated_attention import WITH_SOFT_CAPS, caps_its_scores, implementation_of
from ..layers.stand_ins import StandIn, original_type
from ..program.runner import has_integer_attention, is_fused


def _eager_function_of(module: nn.Module) -> Any:
    forward = inspect.unwrap(original_type(module).forward)
    return forward.__globals__.get("eager_attention_forward")


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    is_unusual = options.get("dropout") or options.get("output_attentions")
    is_ours = has_integer_attention(module) and not isinstance(module, StandIn)
    if is_unusual or not is_ours or query.dtype == torch.float64:
        return _eager_function_of(module)(module, query, key, value, mask, **options)
    scale, softcap = options.get("scaling"), options.get("softcap")
    return attend_with_integers(query, key, value, mask, scale=scale, softcap=softcap), None


def _choose_implementation(module: Any) -> None:
    """A fused module keeps ours under float32 too, since another model may share its config."""
    if not caps_its_scores(module) or not _eager_function_of(module):
        return
    config, name = module.config, implementation_of(module)
    if has_integer_attention(module) and name == "eager" and not config.output_attentions:
        config._attn_implementation = {"": WITH_SOFT_CAPS}
    elif not is_fused(module) and name == WITH_SOFT_CAPS:
        config._attn_implementation = {"": "eager"}


AttentionInterface.register(WITH_SOFT_CAPS, _attend)
AttentionMaskInterface.register(WITH_SOFT_CAPS, eager_mask)
ON_SETTING_ATTENTION.append(_choose_implementation)
