"""Our function for transformers' attention interface, where the exact mode alone would not do.

That is for a quantized cache, and for stand-ins in a model that does not enter the mode.
transformers looks up its attention function by name on each call. Ours takes the name "sdpa", so
that models build their masks as before, and it passes on every other call.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..exactness.deferred import DeferredHeads
from ..exactness.mode import attends_in_integers
from .emulated_attention import AttentionStandIn, EmulatedAttention


def attention_functions() -> Any:
    """transformers has been imported by the time that one of its modules is taken over."""
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS


def _stock() -> Any:
    return sys.modules["transformers.integrations.sdpa_attention"]


def register_our_sdpa() -> None:
    if attention_functions().get("sdpa") is _stock().sdpa_attention_forward:
        attention_functions().register("sdpa", our_sdpa)


def attend_with_integers(
    query: Tensor, key: Any, value: Any, mask: Tensor | None, **options: Any
) -> Tensor:
    """Floats give the same bits as a quantized cache, and also a gradient."""
    needs_gradient = query.requires_grad or (mask is not None and mask.requires_grad)
    needs_gradient |= any(type(x) is not DeferredHeads and x.requires_grad for x in (key, value))
    if not (needs_gradient and torch.is_grad_enabled()):
        key, value = (
            x.for_attention() if type(x) is DeferredHeads and x.kind == kind else x
            for x, kind in ((key, "keys"), (value, "values"))
        )
    if query.shape[0] != key.shape[0] and query.shape[2] == 1:
        return _attend_from_beams(query, key, value, mask, **options | {"causal": False})
    return torch.ops.fakelowp.integer_attention(query, key, value, mask, **options)


def _attend_from_beams(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> Tensor:
    """Beams that share keys are like several queries of one sequence, which read them once."""
    prompts, beams = key.shape[0], query.shape[0] // key.shape[0]

    def as_queries(x: Tensor) -> Tensor:
        heads, width = x.shape[1], x.shape[3]
        return (
            x.expand(query.shape[0], -1, -1, -1).view(prompts, beams, heads, width).transpose(1, 2)
        )

    mask = None if mask is None else as_queries(mask)
    mixed = torch.ops.fakelowp.integer_attention(as_queries(query), key, value, mask, **options)
    return mixed.view(query.shape[0], 1, query.shape[1], mixed.shape[3])


def our_sdpa(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    mixed = None
    if isinstance(module, AttentionStandIn) and not isinstance(module, EmulatedAttention):
        mixed = _attend(torch.ops.fakelowp.attention, module, *args, **kwargs)
    elif len(args) > 2 and type(args[1]) is DeferredHeads and attends_in_integers():
        is_plain = args[0].dtype == args[1].dtype and not torch.is_autocast_enabled("cpu")
        mixed = _attend(attend_with_integers, module, *args, **kwargs) if is_plain else None
    if mixed is None:
        return _stock().sdpa_attention_forward(module, *args, **kwargs)
    return mixed, None


def _attend(
    operator: Any,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """``None`` for a call that needs torch's function, or its complaint."""
    if dropout or options.get("output_attentions"):
        return None
    if options.get("softcap") is not None or query.dim() != 4:
        return None
    has_beams = type(key) is DeferredHeads and query.shape[2] == 1
    if (query.shape[0] != key.shape[0] and not has_beams) or key.shape[1] != value.shape[1]:
        return None
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal) and attention_mask is None
    queries = query.shape[2]
    if causal and queries > 1 and key.shape[2] != queries:
        if key.shape[2] < queries:
            return None
        # The rest is the empty part of a static cache.
        key, value = key[:, :, :queries], value[:, :, :queries]
        position_bias = None if position_bias is None else position_bias[..., :queries]
    if position_bias is not None:
        attention_mask = _stock().create_position_bias_mask(
            position_bias, attention_mask, False, query, key
        )
    return operator(query, key, value, attention_mask, causal=causal, scale=scaling)
