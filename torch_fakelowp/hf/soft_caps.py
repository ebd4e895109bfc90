"""Gives integer attention to models that cap their scores, as Gemma 2 does.

torch's attention has no cap, so transformers runs these under "eager". They get an implementation
of ours instead. It takes eager's masks, and so can pass any unusual call on to the model's code.
"""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from ..conversion.fusing import ON_SETTING_ATTENTION, has_integer_attention
from ..layers.emulated_attention import implementation_of, looks_up_its_attention
from ..layers.exact_attention import attend_with_integers
from ..layers.stand_ins import StandIn, original_type

IMPLEMENTATION = "fakelowp"


def _eager_function_of(module: nn.Module) -> Any:
    forward = inspect.unwrap(original_type(module).forward)
    return forward.__globals__.get("eager_attention_forward")


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if (
        not has_integer_attention(module)
        or options.get("dropout")
        or options.get("output_attentions")
    ):
        return _eager_function_of(module)(module, query, key, value, mask, **options)
    scale, softcap = options.get("scaling"), options.get("softcap")
    return attend_with_integers(query, key, value, mask, scale=scale, softcap=softcap), None


def _choose_implementation(module: Any, in_integers: bool) -> None:
    if not vars(module).get("attn_logit_softcapping") or not looks_up_its_attention(module):
        return
    config, name = module.config, implementation_of(module)
    is_usual = _eager_function_of(module) and not isinstance(module, StandIn)
    if in_integers and name == "eager" and is_usual and not config.output_attentions:
        config._attn_implementation = {"": IMPLEMENTATION}
    elif not in_integers and name == IMPLEMENTATION:
        config._attn_implementation = {"": "eager"}


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, eager_mask)
ON_SETTING_ATTENTION.append(_choose_implementation)
