"""Keeps the blocks of a sparse layer that are zero at zero.

They get no gradient, which is enough for most optimizers. One with momentum from earlier training,
or one that mixes a matrix's entries, would still move them, so each step also puts them back.
"""

from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...schemes.sparse_blocks import as_blocks, spread
from ..weight.spec import plain_weight
from .gradients import with_weight_gradient

_LAYERS: WeakSet[Any] = WeakSet()
_BEFORE_STEP: WeakKeyDictionary[Any, list[tuple[Any, Tensor]]] = WeakKeyDictionary()


def _in_zero_blocks(weight: Tensor, layout: str, block: tuple[int, int]) -> Tensor:
    """A mask in the shape of ``weight``."""
    is_kept = plain_weight(weight, layout).values != 0
    blocks = as_blocks(is_kept, block)
    mask = spread(~blocks.any(3).any(1), blocks, is_kept.shape)
    return mask.t() if layout == "transposed" else mask.reshape(weight.shape)


def _masked(layout: str, block: tuple[int, int], grad: Tensor, weight: Tensor) -> Tensor:
    return grad.masked_fill(_in_zero_blocks(weight, layout, block), 0)


def without_gradient_at_zeros(weight: Tensor, layout: str, block: tuple[int, int]) -> Tensor:
    values = weight.detach()
    return with_weight_gradient(values, weight, partial(_masked, layout, block), values)


@torch.no_grad()
def _note_zeros(optimizer: Any, *_: Any) -> None:
    if not _LAYERS:
        return
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    layers = [layer for layer in _LAYERS if layer._block() and id(layer._owner()) in stepped]
    _BEFORE_STEP[optimizer] = [
        (layer, _in_zero_blocks(layer._float_weight(), layer._packer.spec.layout, layer._block()))
        for layer in layers
    ]


@torch.no_grad()
def _restore_zeros(optimizer: Any, *_: Any) -> None:
    for layer, zeros in _BEFORE_STEP.pop(optimizer, ()):
        layer._float_weight().masked_fill_(zeros, 0)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_note_zeros)
    register_optimizer_step_post_hook(_restore_zeros)


def keep_zeros_of(layer: Any) -> None:
    _watch_optimizers()
    _LAYERS.add(layer)


def forget(layer: Any) -> None:
    _LAYERS.discard(layer)
