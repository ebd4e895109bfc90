"""Connects a packed layer to its ``.weight``."""

import copy
import sys
import warnings
import weakref
from typing import Any

from torch import Tensor

from .traced_weight import is_tracing, traced_weight
from .weight import PackedWeight
from .weight_products import Convolve, Multiply
from .weight_sources import WeightSource

# By the layer's id. A source keeps its layer alive, and not the reverse, so that dropping a model
# frees its memory at once.
_SOURCES: "weakref.WeakValueDictionary[int, LayerSource]" = weakref.WeakValueDictionary()

_LOST_CHANGE = (
    "rounding undid most of a change to a packed weight. To merge an adapter, merge it into the "
    "original float model, and convert the result"
)


def _is_mostly_lost(before: Tensor, wanted: Tensor, after: Tensor) -> bool:
    """The old values lie on the scheme's grid, so a small change is rounded back to them."""
    change, kept = (wanted.float() - before).flatten(), (after.float() - before).flatten()
    return bool(kept @ change < 0.5 * change @ change)


class LayerSource(WeightSource):
    def __init__(self, layer: Any) -> None:
        super().__init__(tuple(layer.weight_shape()), layer._weight_dtype, layer.packed.device)
        self.layer = layer
        self.whole: weakref.ref[Tensor] | None = None

    def _warn_once(self, text: str) -> None:
        if text not in self.layer._warned:
            self.layer._warned = (*self.layer._warned, text)
            name = self.layer._name
            subject = (
                f"layer {name!r}"
                if name
                else f"a {self.shape[1]} to {self.shape[0]} {type(self.layer).__name__}"
            )
            warnings.warn(f"the weight of {subject} {text}", stacklevel=_first_frame_outside())

    def warn_of_orientation(self) -> None:
        """Any other mix-up of the two orientations fails by its shapes."""
        if self.layer._loads_transposed and self.shape[0] == self.shape[1]:
            self._warn_once("has a row for each output, unlike that of the Conv1D that it replaced")

    def values(self) -> Tensor:
        return self.layer.unpacked_weight().to(self.dtype)

    def read(self) -> Tensor:
        self._warn_once(
            "is packed, and is unpacked each time that it is read. That is slow, and skips the "
            "layer's arithmetic. If it happens on each call, exclude the layer from convert"
        )
        self.warn_of_orientation()
        return self.values()

    def values_to_change(self) -> Tensor:
        tied = self.layer.tied_parameter()  # it has not been rounded
        return (
            self.values() if tied is None else tied.detach().to(self.dtype, copy=True).contiguous()
        )

    def write(self, values: Tensor) -> None:
        self.warn_of_orientation()
        before = None if self.device.type == "meta" else self.values_to_change()
        is_tied = self.layer.tied_parameter() is not None
        if before is not None and not (is_tied or values.is_meta) and values.equal(before):
            return  # packing again could round again
        self.layer.write_weight(values)
        if before is not None and _is_mostly_lost(before, values, self.values()):
            # Without the layer's name, so that a whole model's merge warns once.
            warnings.warn(_LOST_CHANGE, stacklevel=_first_frame_outside())

    def replace(self, values: Tensor) -> WeightSource:
        layer, whole = self.layer, self.whole
        before = snapshot_of(layer, layer.packed.clone())
        self.write(values)
        self.layer = before
        successor = _SOURCES[id(layer)] = LayerSource(layer)
        successor.whole = whole
        return successor

    def multiplier(self) -> Multiply | None:
        return self._multiply if len(self.shape) == 2 and not self.layer.by_row else None

    def convolver(self) -> Convolve | None:
        return self.layer.convolve if len(self.shape) > 2 else None

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.warn_of_orientation()
        return self.layer.multiply(x, bias)

    def address(self) -> int:
        return self.layer.packed.data_ptr()


def _first_frame_outside() -> int:
    """The ``stacklevel`` of the code that used the weight, for the function that calls this."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("torch.", "torch_fakelowp.")
    ):
        frame, level = frame.f_back, level + 1
    return level


def snapshot_of(layer: Any, packed: Tensor) -> Any:
    """A layer for earlier views to keep, when this one is given another weight."""
    snapshot = copy.copy(layer)
    snapshot._buffers, snapshot._tie = {**layer._buffers, "packed": packed}, None
    return snapshot


def release_views(layer: Any) -> None:
    """Lets whoever holds the layer's weight keep its present values."""
    if source := _SOURCES.pop(id(layer), None):
        source.layer = snapshot_of(layer, layer.packed)


def weight_of(layer: Any) -> Tensor:
    """The same object each time, for as long as someone holds it."""
    if is_tracing():
        return traced_weight(LayerSource(layer), layer._weight_dtype)
    source = _SOURCES.get(id(layer))
    if source is None or (source.dtype, source.device) != (
        layer._weight_dtype,
        layer.packed.device,
    ):
        source = _SOURCES[id(layer)] = LayerSource(layer)
    weight = source.whole() if source.whole else None
    if weight is None:
        weight = PackedWeight(source)
        weight._is_param = True  # as torch marks any subclass
        source.whole = weakref.ref(weight)
    return weight
