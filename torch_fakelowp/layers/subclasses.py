"""Packed layers that keep the methods of a user's subclass of ``nn.Linear``."""

from functools import cache
from typing import Any

from .linear import PackedLinear


@cache
def packed_subclass(subclass: type, layer_type: type[PackedLinear]) -> type[PackedLinear]:
    """Ours comes between the subclass and ``nn.Linear``.

    So the subclass's ``forward`` still runs, and both its ``super().forward`` and its products with
    ``self.weight`` reach our operator.
    """

    def reduce(self: PackedLinear, protocol: Any) -> Any:
        return _new_layer, (subclass, layer_type), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    return type(f"{layer_type.__name__}_{subclass.__name__}", (subclass, layer_type), members)


def _new_layer(subclass: type, layer_type: type[PackedLinear]) -> PackedLinear:
    """For pickle, which cannot find a class that was made at run time."""
    made = packed_subclass(subclass, layer_type)
    return made.__new__(made)
