"""Copies a model without copying the tensors that the copy will not keep."""

import copy
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from .finding import Survey


def memory_key(tensor: Tensor) -> object:
    """Equal for tensors that are the same values in the same memory."""
    if tensor.is_meta or tensor.numel() == 0:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def copy_model(survey: Survey, stand_ins: dict[int, Any]) -> nn.Module:
    """A deep copy, in which the tensor with each given ``id`` is replaced instead of copied."""
    memo = dict(stand_ins)
    for module, names in survey.modules.items():
        if isinstance(vars(module).get("forward"), FunctionType) and any(module.children()):
            raise ValueError(
                f"cannot copy {names[0] or 'the model'}: its forward was replaced by a function, "
                "which would go on calling the original's layers; undo that, or convert in place"
            )
        for value in vars(module).values():
            # weight_norm and pruning leave such a tensor behind, and deepcopy refuses it.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo.setdefault(id(value), value.detach().clone())
    return copy.deepcopy(survey.model, memo)
