"""Lets a copy of a model use the original's weights, without ever changing them.

Some models write to their weights as they run: RWKV rescales them on its first call.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...layers.weight.functions import targets_of
from ...layers.weight.sources import BORROWED


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def borrow(tensor: Tensor) -> Tensor:
    """Another tensor on the same memory."""
    if not _is_plain(tensor):
        return tensor
    is_parameter = isinstance(tensor, nn.Parameter)
    borrowed = nn.Parameter(tensor.data, tensor.requires_grad) if is_parameter else tensor.data
    vars(borrowed).update(vars(tensor), **{BORROWED: True})
    return borrowed


class CopyOnWrite(TorchDispatchMode):
    """Gives a borrowed parameter memory of its own, just before an operator writes to it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._borrowers: dict[object, list[Tensor]] = {}
        for parameter in model.parameters():
            if vars(parameter).get(BORROWED):
                self._borrowers.setdefault(parameter.untyped_storage(), []).append(parameter)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in (
            tree_leaves(targets_of(func, args, kwargs)) if func._schema.is_mutable else ()
        ):
            if _is_plain(target):
                self._separate(target)
        return func(*args, **kwargs)

    def _separate(self, target: Tensor) -> None:
        if borrowers := self._borrowers.pop(target.untyped_storage(), None):
            memory = target.untyped_storage().clone()
            for tensor in (*borrowers, target):
                place = (tensor.storage_offset(), tensor.shape, tensor.stride())
                tensor.data = tensor.new_empty(0).set_(memory, *place)
                vars(tensor).pop(BORROWED, None)
