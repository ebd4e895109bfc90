"""Rearranges a cache that holds nothing but keys and values for each position of each sequence."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ...native.library import ops
from ..cache import GROWING_LAYERS, GrowingLayer


def _parts(cache: Any) -> tuple[Any, Any]:
    """That of self-attention, and that of cross-attention or None."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def _used_layers(part: Any) -> list[Any]:
    return [] if part is None else [layer for layer in part.layers if layer.is_initialized]


def _is_known_layer(layer: Any) -> bool:
    is_known = type(layer) in (*GROWING_LAYERS, *GROWING_LAYERS.values())
    is_usual = is_known and not getattr(layer, "record_past", False)
    return is_usual and (not layer.is_initialized or vars(layer)["keys"].dim() == 4)


def holds_only_positions(cache: Any) -> bool:
    return all(
        type(part) is DynamicCache
        and not part.offloading
        and all(map(_is_known_layer, part.layers))
        for part in (_parts(cache) if type(cache) is EncoderDecoderCache else [cache])
    )


def is_filled(cache: Any, length: int) -> bool:
    """Whether each layer is ours, and has one position for each token of the prompt."""
    return holds_only_positions(cache) and all(
        isinstance(layer, GrowingLayer) and layer.get_seq_length() == length
        for layer in _parts(cache)[0].layers or [None]
    )


def repeat(cache: Any, copies: int, are_beams: bool) -> None:
    """Beams share their cross-attention cache, if only integer attention reads it."""
    own, cross = _parts(cache)
    own.batch_repeat_interleave(copies)
    is_quantized = all(
        isinstance(x, GrowingLayer) and x.is_quantized() for x in _used_layers(cross)
    )
    if cross is not None and not (are_beams and is_quantized):
        cross.batch_repeat_interleave(copies)


def select(cache: Any, places: list[int], count: int) -> None:
    """Keeps these of ``count`` sequences. Those that share a cache stay or go together."""
    for part in _parts(cache):
        for layer in _used_layers(part):
            sharers = count // len(vars(layer)["keys"])
            layer.batch_select_indices(torch.tensor(places[::sharers], device="cpu") // sharers)


def rewind(cache: Any, most: int) -> None:
    """To at most so many positions, and to equally many in all layers."""
    layers = _parts(cache)[0].layers
    length = min(most, *(layer.get_seq_length() for layer in layers))
    for layer in layers:
        layer.rewind(length)


def follow_parents(cache: Any, tokens: Tensor, parents: list[int]) -> None:
    """The beams of one prompt have the same cross-attention cache already."""
    stored = [x for layer in _parts(cache)[0].layers for x in layer.stored()]
    ops._follow_parents(stored, tokens, parents)
