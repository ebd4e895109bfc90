"""A tensor whose floats are made only if something asks for them."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_METADATA = frozenset(
    {Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim", "is_cpu"))}
)
_in_use: WeakValueDictionary[Any, Any] = WeakValueDictionary()


def one_for(key: Any, source: Any) -> Any:
    """An earlier source with this key while a tensor still uses it, or else this one.

    The table lies in this folder because a trace would otherwise take it for an effect.
    """
    return _in_use.setdefault(key, source)


class DeferredHeads(Tensor):
    """Keys or values from a cache. Integer attention calls ``for_attention``, and any other use
    calls ``floats``. So the cache learns which of the two forms the model needs."""

    kind: str
    floats: Callable[[], Tensor]
    for_attention: Callable[[], Tensor]

    def __new__(
        cls, kind: str, sizes: Any, dtype: torch.dtype, floats: Any, for_attention: Any
    ) -> "DeferredHeads":
        self: DeferredHeads = Tensor._make_wrapper_subclass(
            cls, sizes, [0] * len(sizes), dtype=dtype, device=torch.device("cpu"), storage_size=0
        )
        vars(self).update(
            kind=kind, sizes=torch.Size(sizes), floats=floats, for_attention=for_attention
        )
        return self

    @property
    def shape(self) -> Any:  # type: ignore[override]
        """As it was given, which keeps the symbolic sizes of a trace."""
        return vars(self)["sizes"]

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _METADATA:
            return cls.__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda x: x.floats(), (args, kwargs or {}))
        return func(*args, **kwargs)
