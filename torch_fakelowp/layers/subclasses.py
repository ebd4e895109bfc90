"""Packed layers that keep the methods of a user's subclass of a stock layer."""

from typing import Any

from .packed import PackedModule

_MADE: dict[tuple[type, type], type[PackedModule]] = {}


def packed_subclass(subclass: type, layer_type: type[PackedModule]) -> type[PackedModule]:
    """Ours comes between the subclass and the stock layer.

    So the subclass's ``forward`` still runs, and both its ``super().forward`` and its products with
    ``self.weight`` reach our operator.
    """

    def reduce(self: PackedModule, protocol: Any) -> Any:
        return _new_layer, (subclass, layer_type), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    bases = (subclass, layer_type)
    if bases not in _MADE:
        _MADE[bases] = type(f"{layer_type.__name__}_{subclass.__name__}", bases, members)
    return _MADE[bases]


def _new_layer(subclass: type, layer_type: type[PackedModule]) -> PackedModule:
    """For pickle, which cannot find a class that was made at run time."""
    made = packed_subclass(subclass, layer_type)
    return made.__new__(made)
