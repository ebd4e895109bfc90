"""Lets transformers' ``DynamicCache`` grow without being copied for each token.

A layer of that cache holds ``keys`` and ``values``, and makes both anew to add a position. Here
they are views of longer tensors, into whose next positions the attention operator writes:

    | out of the window |      keys      | new | room to grow |

Nothing that was ever in a view is overwritten, so whoever holds an earlier one keeps its values. If
other code gives the layer new tensors, as beam search does, they are copied into new room. A room
is half as long again as its contents, so each position is copied about twice as the cache grows.
"""

import sys
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

# By layer. A room is kept outside it, so that no copy or pickle of the cache holds one.
_ROOMS: "WeakKeyDictionary[Any, Room]" = WeakKeyDictionary()


def growable_layer(cache: Any, index: int) -> Any:
    """The cache's layer, or ``None`` if it is of a sort that has to be updated by its own code."""
    stock = sys.modules["transformers.cache_utils"]
    if type(cache) is not stock.DynamicCache or cache.offloading or "update" in cache.__dict__:
        return None
    while index >= len(cache.layers) and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    if type(layer) is stock.DynamicSlidingWindowLayer:
        return None if getattr(layer, "record_past", False) else layer
    return layer if type(layer) is stock.DynamicLayer else None


def past_length(layer: Any) -> int:
    shape: Any = layer.keys.shape if layer.is_initialized else ()
    return shape[2] if len(shape) == 4 else 0


class Room:
    """The longer tensors behind one layer."""

    def __init__(self, layer: Any, x: Tensor, heads: int, head_size: int) -> None:
        self.end = past_length(layer)
        needed = self.end + x.size(1)
        shape = (x.size(0), heads, needed + needed // 2, head_size)
        self.keys, self.values = x.new_empty(shape), x.new_empty(shape)
        self.form = (x.size(0), x.dtype, torch.is_inference_mode_enabled())
        self.capacity = shape[2]
        self.views: tuple[ref[Tensor], ...] = ()  # those that the layer was last given
        for room, past in ((self.keys, layer.keys), (self.values, layer.values)):
            room[:, :, needed:] = 0  # since a pickle of a view holds all that lies behind it
            if self.end == 0:
                continue
            if past.shape != (*shape[:2], self.end, head_size):
                raise ValueError(
                    f"the cache has shape {tuple(past.shape)}, but this call needs a batch of "
                    f"{shape[0]} with {heads} heads of size {head_size}"
                )
            room[:, :, : self.end] = past

    @classmethod
    def behind(cls, layer: Any, x: Tensor, heads: int, head_size: int) -> "Room":
        """One that has the layer's past, and space for the positions of ``x``."""
        room = _ROOMS.get(layer)
        if (
            room is not None
            and room.end
            and room.views
            and room.views[0]() is layer.keys
            and room.views[1]() is layer.values
        ):
            batch, count, _ = x.shape
            form = (batch, x.dtype, torch.is_inference_mode_enabled())
            if form == room.form and room.end + count <= room.capacity:
                return room
        room = _ROOMS[layer] = cls(layer, x, heads, head_size)
        return room

    def extended(self, past: int, count: int) -> tuple[Tensor, Tensor]:
        """Keys and values, of which the last ``count`` positions are still to be written."""
        start, length = self.end - past, past + count
        return self.keys.narrow(2, start, length), self.values.narrow(2, start, length)

    def publish(self, layer: Any, keys: Tensor, values: Tensor, count: int) -> None:
        """What the layer's ``update`` does, once the new positions have been written."""
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        if layer.is_sliding:
            layer.cumulative_length += count
            keys, values = (whole[:, :, 1 - layer.sliding_window :] for whole in (keys, values))
        self.end += count
        self.views = ref(keys, self._release), ref(values)
        layer.keys, layer.values = keys, values

    def _release(self, _view: object) -> None:
        """Once the layer has other tensors, the room would only hold a second copy of them."""
        self.views = ()
        del self.keys, self.values
