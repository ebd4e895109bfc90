"""Gives a dtype and a device to a model whose every weight is packed.

transformers takes both from the first parameter. A model with no bias and no norm weight, such as
OLMo, has none left.
"""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from ..layers.packed import PackedModule


def _fall_back_to_a_layer(name: str, read: Callable[[PackedModule], Any]) -> None:
    original = getattr(PreTrainedModel, name).fget

    def get(self: Any) -> Any:
        try:
            return original(self)
        except StopIteration:
            return next(read(layer) for layer in self.modules() if isinstance(layer, PackedModule))

    setattr(PreTrainedModel, name, property(get, doc=original.__doc__))


_fall_back_to_a_layer("dtype", lambda layer: layer._weight_dtype)
_fall_back_to_a_layer("device", lambda layer: layer.packed.device)
