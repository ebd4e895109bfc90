"""Classes that are made at run time, from one of ours and one of a user's or a library's."""

from typing import Any

from torch import nn

from .packed import PackedModule

_MADE: dict[tuple[type, ...], Any] = {}


def joined_class(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
    """The same bases always give the same class."""

    def reduce(self: nn.Module, protocol: Any) -> Any:
        return _new_module, (name, bases, members), self.__getstate__()

    if bases not in _MADE:
        _MADE[bases] = type(
            name, bases, members | {"__reduce_ex__": reduce, "__module__": __name__}
        )
    return _MADE[bases]


def _new_module(name: str, bases: tuple[type, ...], members: dict[str, Any]) -> nn.Module:
    """For pickle, which cannot find a class that was made at run time."""
    made = joined_class(name, bases, members)
    return made.__new__(made)


def packed_subclass(subclass: type, layer_type: type[PackedModule]) -> type[PackedModule]:
    """Ours comes between a user's subclass and the stock layer.

    So the subclass's ``forward`` still runs, and both its ``super().forward`` and its products with
    ``self.weight`` reach our operator.
    """
    return joined_class(f"{layer_type.__name__}_{subclass.__name__}", (subclass, layer_type), {})
