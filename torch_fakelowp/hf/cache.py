"""Lets transformers' ``DynamicCache`` grow in place, and hold what integer attention reads.

When a fused model uses such a cache, its layers become these. Their keys and values are views of
longer buffers (see csrc/ops/cache.cpp). They are quantized as soon as integer attention reads them,
unless anything else does too, since that would then see other numbers.

Any other reader gets plain contiguous floats, and a pickle is a stock layer. No bit is lost by
that, because those floats quantize to the same numbers again.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ..exactness.deferred import DeferredHeads, one_for
from ..exactness.mode import attends_in_integers
from ..layers.attention_interface import register_our_sdpa
from ..layers.weight.functions import is_tracing
from ..native.library import ops
from ..native.shapes import features_in_row
from ..program.calls import PREPARERS

_KINDS = ("keys", "values")
_QUANTIZABLE = (torch.float32, torch.float16, torch.bfloat16)
# Only a layer that has been quantized has this attribute.
_DTYPE = "float_dtype"
# A sliding window keeps so many earlier positions, so that wrong guesses can be taken back.
_SPARE_POSITIONS = 32
# A cache that was made without a config adds layers of this class as they are needed.
_NEW_LAYERS = "layer_class_to_replicate"


def _is_quantized(state: dict[str, Any], x: Tensor | None) -> bool:
    return x is not None and x.dtype == torch.uint8 and _DTYPE in state


def _as_floats(state: dict[str, Any], kind: str, x: Any) -> Any:
    if not _is_quantized(state, x):
        return x
    return ops.dequantize_heads(x, kind, features_in_row(kind, x.shape[3])).to(state[_DTYPE])


def _window_of(state: dict[str, Any], x: Tensor) -> Tensor:
    return x[:, :, 1 - state["sliding_window"] :] if "sliding_window" in state else x


def _mode_of(x: Tensor) -> torch.inference_mode:
    """For a copy that takes the place of x. The mode of whoever happens to ask for it must neither
    cut it off from its gradients, nor make it an inference tensor."""
    return torch.inference_mode(x.is_inference())


class _Handout:
    """Keys or values on their way to the model. Their layer keeps the form that it asks for.

    ``whole`` has every position that attention sees, in either form. The layer holds that or its
    window. Once floats have been asked for, they are the only form, since they can be written to.
    """

    def __init__(self, state: dict[str, Any], kind: str, whole: Tensor) -> None:
        self._state, self._kind, self._whole = state, kind, whole
        self._held = state[kind]  # while the layer holds this, we may replace it
        self._quantized = whole if _is_quantized(state, whole) else None
        self._floats: Tensor | None = None

    def _keep(self, x: Tensor) -> None:
        if self._state[self._kind] is self._held:
            self._state[self._kind] = self._held = x

    def floats(self) -> Tensor:
        if self._floats is None:
            with _mode_of(self._whole):
                self._floats = _as_floats(self._state, self._kind, self._whole)
                if self._quantized is not None:
                    self._keep(_window_of(self._state, self._floats))
        return self._floats

    def for_attention(self) -> Tensor:
        if self._floats is not None:
            return self._floats
        if self._quantized is None:
            self._state[_DTYPE] = self._whole.dtype
            self._quantized = ops.quantize_heads(self._whole, self._kind)
            self._keep(_compact_window_of(self._state, self._quantized))
        return self._quantized

    def deferred(self) -> Tensor:
        *sizes, width = self._whole.shape
        dtype = self._whole.dtype
        if self._quantized is not None:
            width, dtype = features_in_row(self._kind, width), self._state[_DTYPE]
        return DeferredHeads(self._kind, [*sizes, width], dtype, self.floats, self.for_attention)


def _compact_window_of(state: dict[str, Any], x: Tensor) -> Tensor:
    """A view would keep all of a long prompt alive."""
    is_long = "sliding_window" in state and x.shape[2] > state["sliding_window"] + _SPARE_POSITIONS
    return _window_of(state, x).clone() if is_long else _window_of(state, x)


def _plain_attribute(kind: str) -> Any:
    def get(layer: Any) -> Any:
        state = vars(layer)
        x = state[kind]
        if x is None or is_tracing():
            return _as_floats(state, kind, x)
        if _is_quantized(state, x) and attends_in_integers():  # as cross-attention reads them
            # Every reader has to get the same floats, or a write to one's would be lost.
            return one_for((id(state), kind, id(x)), _Handout(state, kind, x)).deferred()
        # The layer keeps the copy, so that a write to it takes effect. As in transformers, that
        # holds until its next update, which for cross-attention never comes.
        with _mode_of(x):
            state[kind] = ops._without_reserve(_as_floats(state, kind, x))
        return state[kind]

    def put(layer: Any, x: Any) -> None:
        vars(layer)[kind] = x.floats() if type(x) is DeferredHeads else x

    return property(get, put)


def _on_stored_form(name: str) -> Any:
    """For a method that only picks sequences or positions, which it can do in either form.

    It runs on a stock layer with the same attributes, so our properties turn nothing into floats.
    """

    def method(layer: Any, *args: Any, **kwargs: Any) -> Any:
        stock: Any = object.__new__(layer._stock_class)
        stock.__dict__ = vars(layer)
        return getattr(stock, name)(*args, **kwargs)

    return method


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    _stock_class: Any = DynamicLayer
    keys, values = map(_plain_attribute, _KINDS)
    crop = _on_stored_form("crop")
    reorder_cache = _on_stored_form("reorder_cache")
    batch_select_indices = _on_stored_form("batch_select_indices")
    batch_repeat_interleave = _on_stored_form("batch_repeat_interleave")

    def is_quantized(self) -> bool:
        return all(_is_quantized(self.__dict__, vars(self)[kind]) for kind in _KINDS)

    def stored(self) -> list[Tensor]:
        """Its keys and values as it holds them."""
        return [vars(self)[kind] for kind in _KINDS] if self._has_heads() else []

    def rewind(self, length: int) -> None:
        """Takes back the last update's positions after these, even if a window has moved on."""
        state, count = self.__dict__, self.get_seq_length() - length
        kept = min(length, self.sliding_window - 1) if self.is_sliding else length
        if count > 0:
            heads: dict[str, Any] = {
                kind: ops._rewound(state[kind], count, kept) for kind in _KINDS
            }
            state.update(heads | ({"cumulative_length": length} if self.is_sliding else {}))

    def _has_heads(self) -> bool:
        return self.is_initialized and vars(self)["keys"].dim() == 4

    def _can_append(self, kind: str, added: Tensor) -> bool:
        state = self.__dict__
        past = state[kind] if self._has_heads() else added
        dtype = (
            state[_DTYPE] if _is_quantized(state, past) and attends_in_integers() else past.dtype
        )
        needs_gradient = torch.is_grad_enabled() and (past.requires_grad or added.requires_grad)
        fits = added.dim() == 4 and added.numel() > 0 and dtype == added.dtype
        return fits and past.is_cpu and not needs_gradient

    def _append(self, kind: str, added: Tensor) -> Tensor:
        state = self.__dict__
        is_quantized = _is_quantized(state, state[kind])
        whole = ops._append(state[kind], ops.quantize_heads(added, kind) if is_quantized else added)
        state[kind] = (_compact_window_of if is_quantized else _window_of)(state, whole)
        return whole

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        state, added = self.__dict__, (key_states, value_states)
        is_usual = not state.get("record_past") and not is_tracing()
        if not is_usual or not all(map(self._can_append, _KINDS, added)):
            return super().update(key_states, value_states, *args, **kwargs)
        if self._has_heads():
            whole = tuple(map(self._append, _KINDS, added))
            if self.is_sliding:
                state["cumulative_length"] += key_states.shape[2]
        else:
            whole = super().update(key_states, value_states, *args, **kwargs)
        has_usual_rows = key_states.dtype in _QUANTIZABLE and key_states.dtype == value_states.dtype
        # The size of a quantized key would not tell whether its last feature is a spare one.
        if not attends_in_integers() or not has_usual_rows or key_states.shape[3] % 2:
            return whole
        return tuple(_Handout(state, *each).deferred() for each in zip(_KINDS, whole, strict=True))

    def get_seq_length(self) -> int:
        if self.is_sliding or not self._has_heads():
            return super().get_seq_length()
        return vars(self)["keys"].shape[2]

    def _state_without_reserve(self, in_floats: bool) -> dict[str, Any]:
        state = dict(vars(self))
        for kind in _KINDS:
            if (x := state[kind]) is not None:
                with _mode_of(x):
                    x = _as_floats(state, kind, x) if in_floats else x
                    state[kind] = ops._without_reserve(x)
        return state

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self._state_without_reserve(in_floats=True)
        state.pop(_DTYPE, None)
        return self._stock_class.__new__, (self._stock_class,), state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A shared prefix is copied for each use, and should stay small."""
        layer: Any = object.__new__(type(self) if _DTYPE in vars(self) else self._stock_class)
        vars(layer).update(copy.deepcopy(self._state_without_reserve(in_floats=False), memo))
        return layer


class GrowingSlidingLayer(GrowingLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    _stock_class = DynamicSlidingWindowLayer


GROWING_LAYERS = {each._stock_class: each for each in (GrowingLayer, GrowingSlidingLayer)}


def _let_caches_grow(
    arguments: tuple[Any, ...], afterwards: list[Callable[[], None]] | None
) -> None:
    # A cache that the model makes itself first shows in the call of a block. It grows only once it
    # is passed back, so until then it needs our layers only to hold integers.
    if afterwards is None and not attends_in_integers():
        return
    for given in arguments:
        if type(given) is EncoderDecoderCache:
            _let_caches_grow((given.self_attention_cache,), afterwards)
            if attends_in_integers():  # it never grows, but it can be quantized
                _let_caches_grow((given.cross_attention_cache,), afterwards)
        elif type(given) is DynamicCache:
            if attends_in_integers():
                register_our_sdpa()
            for layer in given.layers:
                # In place, since the caller may hold the layer too.
                if type(layer) in GROWING_LAYERS:
                    layer.__class__ = GROWING_LAYERS[type(layer)]
            # Only for this call, so that a pickle names no class of ours.
            adds_layers = not given.layers and vars(given).get(_NEW_LAYERS) is DynamicLayer
            if adds_layers and afterwards is not None:
                afterwards.append(partial(setattr, given, _NEW_LAYERS, DynamicLayer))
                setattr(given, _NEW_LAYERS, GrowingLayer)


PREPARERS.append(_let_caches_grow)
