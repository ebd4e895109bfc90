"""Lets transformers' ``DynamicCache`` grow without being copied for each token.

When a fused model is given such a cache, its layers are replaced by these. Their keys and values
are views of longer buffers (see csrc/ops/cache.cpp), and only ``update`` and ``reorder_cache`` see
them so. Any other reader gets plain contiguous tensors, and a copy or a pickle is a stock layer.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ..layers.weight.functions import is_tracing
from ..native.library import ops
from ..program.calls import PREPARERS


def _plain_attribute(name: str) -> Any:
    def get(layer: Any) -> Any:
        x = vars(layer)[name]
        # The layer keeps the copy, so that a write to it takes effect.
        if x is not None and not is_tracing():
            x = vars(layer)[name] = ops._without_reserve(x)
        return x

    return property(get, lambda layer, x: vars(layer).__setitem__(name, x))


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    keys, values = _plain_attribute("keys"), _plain_attribute("values")

    def _has_heads(self) -> bool:
        return self.is_initialized and vars(self)["keys"].dim() == 4

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        own = self.__dict__
        pairs = (own["keys"], key_states), (own["values"], value_states)
        is_usual = self._has_heads() and not own.get("record_past") and not is_tracing()
        if not is_usual or not all(_can_append(*pair) for pair in pairs):
            return super().update(key_states, value_states, *args, **kwargs)
        whole = kept = [ops._append(*pair) for pair in pairs]
        if self.is_sliding:
            own["cumulative_length"] += key_states.shape[2]
            kept = [x[:, :, 1 - own["sliding_window"] :] for x in whole]
        own["keys"], own["values"] = kept
        return tuple(whole)

    def get_seq_length(self) -> int:
        if self.is_sliding or not self._has_heads():
            return super().get_seq_length()
        return vars(self)["keys"].shape[2]

    def reorder_cache(self, beam_idx: Any) -> None:
        for name in ("keys", "values") if self.get_seq_length() > 0 else ():
            self.__dict__[name] = vars(self)[name].index_select(0, beam_idx)

    def __reduce_ex__(self, protocol: Any) -> Any:
        stock = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer
        return stock.__new__, (stock,), vars(self) | {"keys": self.keys, "values": self.values}


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    pass


def _can_append(past: Tensor, added: Tensor) -> bool:
    needs_gradient = torch.is_grad_enabled() and (past.requires_grad or added.requires_grad)
    fits = added.dim() == 4 and added.numel() > 0 and past.dtype == added.dtype
    return fits and past.is_cpu and not needs_gradient


_GROWING: dict[type, type] = {
    DynamicLayer: GrowingLayer,
    DynamicSlidingWindowLayer: GrowingSlidingLayer,
}


def _let_caches_grow(arguments: tuple[Any, ...]) -> None:
    for given in arguments:
        cache = given.self_attention_cache if type(given) is EncoderDecoderCache else given
        for index, layer in enumerate(cache.layers) if type(cache) is DynamicCache else ():
            if type(layer) in _GROWING:
                cache.layers[index] = object.__new__(_GROWING[type(layer)])
                cache.layers[index].__dict__ = vars(layer)  # for whoever still holds that one


PREPARERS.append(_let_caches_grow)
