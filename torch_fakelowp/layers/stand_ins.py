"""Modules that keep their state, and get another class so as to run on our operators.

Only the class changes. So hooks, attributes, state-dict keys and every reference to the module
stay as they were, and giving the class back undoes it all.
"""

from typing import Any, ClassVar

from torch import nn

from .packed import NEW_LAYER_HOOKS

_MADE: dict[tuple[type, type], type["StandIn"]] = {}


class StandIn(nn.Module):
    """A subclass that names its ``_original_type`` also inherits from it.

    One that does not is a mixin, which is combined with each class that it takes over. Members
    start with an underscore, to keep out of the way of that class's own.
    """

    _role: ClassVar[str]  # which files store
    _original_type: ClassVar[type[nn.Module]]

    @classmethod
    def _take_over(cls, module: Any) -> None:
        is_mixin = not hasattr(cls, "_original_type")
        module.__class__ = _combined(cls, type(module)) if is_mixin else cls

    def _hand_back(self) -> None:
        self.__class__ = self._original_type  # type: ignore[assignment]

    def _why_idle(self) -> str | None:
        """Why it would now run the original's code, if it would."""
        return None


def _combined(mixin: type[StandIn], original: type) -> type[StandIn]:
    """It has the original's name, by which transformers knows its modules."""

    def reduce(self: StandIn, protocol: Any) -> Any:
        return _new_stand_in, (mixin, original), self.__getstate__()

    if (mixin, original) not in _MADE:
        members = {"__reduce_ex__": reduce, "__module__": __name__, "_original_type": original}
        _MADE[mixin, original] = type(original.__name__, (mixin, original), members)
        for hook in NEW_LAYER_HOOKS:
            hook()
    return _MADE[mixin, original]


def _new_stand_in(mixin: type[StandIn], original: type) -> StandIn:
    """For pickle, which cannot find a class that was made at run time."""
    made = _combined(mixin, original)
    return made.__new__(made)


def original_type(module: nn.Module) -> type[nn.Module]:
    return module._original_type if isinstance(module, StandIn) else type(module)


def qualified_name(cls: type) -> str:
    """For knowing a class of transformers without importing it."""
    return f"{cls.__module__}.{cls.__qualname__}"
