"""The inputs that users give for measuring or calibrating a model."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.utils._pytree import tree_map

from .borrowing import CopyOnWrite


class StopRun(BaseException):
    """Raised by a hook that has seen enough. No handler in the model's own code catches it."""


def _copy_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    try:
        return copy.deepcopy(value)
    except RuntimeError as error:
        name = type(value).__name__
        raise ValueError(f"cannot copy the {name} argument; make it under no_grad()") from error


def _takes_one_mapping(model: nn.Module, kwargs: dict[str, Any]) -> bool:
    """Whether ``forward`` wants the mapping itself, as a SentenceTransformer wants its features."""
    if isinstance(model, ScriptModule):
        return False
    signature = inspect.signature(model.forward)

    def binds(*args: Any, **kwargs: Any) -> bool:
        try:
            return bool(signature.bind(*args, **kwargs))
        except TypeError:
            return False

    return (
        bool(kwargs)
        and signature.parameters.keys().isdisjoint(kwargs)
        and not binds(**kwargs)
        and binds(kwargs)
    )


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run(self, model: nn.Module, context: AbstractContextManager[Any] | None = None) -> Any:
        """On copies, because a model may write to its input or grow a cache."""
        args, kwargs = tree_map(_copy_argument, (self.args, dict(self.kwargs)))
        if not args and _takes_one_mapping(model, kwargs):
            args, kwargs = (kwargs,), {}
        with suppress(StopRun), CopyOnWrite(model), context or nullcontext():
            return model(*args, **kwargs)


def read_batches(name: str, items: Iterable[Any]) -> list[Batch]:
    """Each item is a tensor, a tuple of arguments or a mapping of keyword arguments."""
    if isinstance(items, (Tensor, Mapping, str)):
        raise TypeError(f"{name} is one {type(items).__name__}, expected a list of batches")
    batches = []
    for item in items:
        if isinstance(item, Mapping):
            batches.append(Batch((), item))
        elif isinstance(item, (Tensor, tuple, list)):
            batches.append(Batch((item,) if isinstance(item, Tensor) else tuple(item), {}))
        else:
            raise TypeError(
                f"{name} holds a {type(item).__name__}, expected tensors, tuples or mappings"
            )
    if not batches:
        raise ValueError(f"{name} is empty")
    return batches
