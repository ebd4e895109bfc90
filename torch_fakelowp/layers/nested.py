"""Nested tensors, whose members differ in length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_nested(value: Any) -> bool:
    return getattr(value, "is_nested", False) is True  # torch.fx passes a proxy


def dense(tensor: Tensor) -> Tensor:
    """The rows of a nested tensor's members, one after another, or else the tensor itself."""
    return (
        torch.cat([t.reshape(-1, t.shape[-1]) for t in tensor.unbind()])
        if tensor.is_nested
        else tensor
    )


def map_rows(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    """Applies a function of the last dimension to all the members in one call."""
    if x.layout == torch.jagged:
        values = function(x.values())
        return torch.nested.nested_tensor_from_jagged(
            values, x.offsets(), x.lengths(), x._ragged_idx
        )
    members = x.unbind()
    rows = [member.reshape(-1, member.shape[-1]) for member in members]
    results = function(torch.cat(rows)).split([len(part) for part in rows])
    pairs = zip(results, members, strict=True)
    return torch.nested.as_nested_tensor(
        [y.view(*member.shape[:-1], y.shape[1]) for y, member in pairs]
    )


def padded(x: Tensor) -> tuple[Tensor, Tensor]:
    """A batch of sequences as a plain tensor, and a mask that is True at the padding."""
    members = list(x.unbind())
    lengths = torch.tensor([len(member) for member in members])
    batch = torch.nn.utils.rnn.pad_sequence(members, batch_first=True)
    return batch, torch.arange(batch.shape[1]) >= lengths[:, None]


def nested_like(x: Any, batch: Tensor, padding: Tensor) -> Tensor:
    """The inverse of `padded`."""
    rows = batch[~padding]
    if x.layout == torch.jagged and x.lengths() is None:
        return torch.nested.nested_tensor_from_jagged(rows, x.offsets())
    return torch.nested.as_nested_tensor(
        list(rows.split((~padding).sum(1).tolist())), layout=x.layout
    )
