"""Modules that keep their state, and get another class so as to run on our operators.

Only the class changes. So hooks, attributes, state-dict keys and every reference to the module
stay as they were, and giving the class back undoes it all.
"""

from typing import Any, ClassVar

from torch import nn

from ..schemes import Config
from .subclasses import joined_class


class StandIn(nn.Module):
    """A subclass that names its ``_original_type`` also inherits from it.

    One that does not is a mixin, which is combined with each class that it takes over. Members
    start with an underscore, to keep out of the way of that class's own.
    """

    _role: ClassVar[str]  # which files store
    _original_type: ClassVar[type[nn.Module]]

    @classmethod
    def _take_over(cls, module: Any) -> None:
        if hasattr(cls, "_original_type"):
            module.__class__ = cls
            return
        # It has the original's name, by which transformers knows its modules.
        original = type(module)
        members = {"_original_type": original}
        module.__class__ = joined_class(original.__name__, (cls, original), members)

    def _configure(self, config: Config) -> None:
        raise ValueError(f"a module in the role {self._role!r} takes no config")

    def _config(self) -> Config | None:
        """What `_configure` was given, which files store too."""
        return None

    def _hand_back(self) -> None:
        self.__class__ = self._original_type  # type: ignore[assignment]

    def _why_idle(self) -> str | None:
        """Why it would now run the original's code, if it would."""
        return None


def original_type(module: nn.Module) -> type[nn.Module]:
    return module._original_type if isinstance(module, StandIn) else type(module)


def qualified_name(cls: type) -> str:
    """For knowing a class of transformers without importing it."""
    return f"{cls.__module__}.{cls.__qualname__}"
