"""Gathers a block's tensors and options as the block operators take them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conversion.families import Family
from ..exactness.forward import is_fused
from ..layers.activations import function_of
from ..layers.product import PackedProduct
from ..native.library import ops
from .parts import norm_operands

_attention_block, _feed_forward_block = ops.attention_block.default, ops.feed_forward_block.default
_cached_attention_block = ops.cached_attention_block.default


def exact_gelu(x: Tensor) -> Tensor:
    """In place of ``F.gelu``, in a block that release 0.2 optimized."""
    return torch.ops.fakelowp.apply_function(x, "gelu")


def part_of(block: nn.Module, name: str) -> Any:
    part: Any = block
    for step in name.split("."):
        part = getattr(part, step, None)
    return part


def _function_name(block: nn.Module, family: Family) -> str | None:
    function = part_of(block, family.function)
    if function is exact_gelu or (function is F.gelu and is_fused(block)):
        return "gelu"
    return "relu" if function is F.relu else function_of(function)


def unfit_part(block: nn.Module, family: Family) -> str | None:
    """Why the operators cannot take the block's parts, if they cannot."""
    for name in family.layers():
        layer = part_of(block, name)
        is_plain = isinstance(layer, PackedProduct) and type(layer).forward is PackedProduct.forward
        if not is_plain or not layer.config.rotates or layer.relu:
            return f"{name} is not a plain rotated layer"
        if layer.packed.is_meta:
            return "its weights are on the meta device"
    for name in (*family.norms, *family.head_norms):
        if norm_operands(part_of(block, name)) is None:
            return f"{name} is not a norm that fusing knows"
    norms: Any = [norm_operands(part_of(block, n)) for n in (family.norms[0], *family.head_norms)]
    if any((n.bias, n.eps, n.center) != (None, norms[0].eps, False) for n in norms[1:]):
        return "the norms of its heads differ from its own"
    if _function_name(block, family) is None:
        return f"{family.function} is not a function that fusing knows"
    for name, module in block.named_modules():
        is_used = not name or any(f"{part}.".startswith(f"{name}.") for part in family.parts())
        if not is_used and type(module) not in (nn.Dropout, nn.Identity):
            return f"fusing has no place for {name}"
    return None


def _half(block: nn.Module, names: tuple[str, ...], norm: str, is_first: bool) -> tuple[Any, ...]:
    layers = [part_of(block, name) for name in names]
    biases = [layer.bias for layer in layers]
    given = [bias for bias in biases if bias is not None]
    biases = [given[0].new_empty(0) if bias is None else bias for bias in biases] if given else []
    operands: Any = norm_operands(part_of(block, norm))
    return [layer.packed for layer in layers], biases, *operands, is_first


@dataclass
class Operands:
    attention: Any
    first_half: tuple[Any, ...]
    head_norms: tuple[Tensor | None, ...]
    second_half: tuple[Any, ...]
    head_size: int
    key_heads: int

    @classmethod
    def of(cls, block: Any, family: Family) -> "Operands":
        attention = part_of(block, family.attention)
        is_first = bool(block.norm_first) if family.norm_first is None else family.norm_first
        size = getattr(attention, family.head_size)
        first = _half(block, family.attention_layers, family.norms[0], is_first)
        second = _half(block, family.feed_forward_layers, family.norms[1], is_first)
        keys, output = (
            part_of(block, name)
            for name in (family.attention_layers[1], family.attention_layers[-1])
        )
        return cls(
            attention,
            (*first, size, getattr(attention, "scaling", size**-0.5)),
            tuple(part_of(block, name).weight for name in family.head_norms) or (None, None),
            (*second, _function_name(block, family)),
            size,
            (output.in_features if keys is output else keys.out_features) // size,
        )

    def run(
        self,
        x: Tensor,
        mask: Tensor | None,
        is_causal: bool = False,
        angles: tuple[Tensor | None, ...] = (None, None),
        cache: tuple[Tensor, ...] = (),
    ) -> Tensor:
        attend = _cached_attention_block if cache else _attention_block
        x = attend(x, *cache, *self.first_half, mask, is_causal, 0, *angles, *self.head_norms)
        return _feed_forward_block(x, *self.second_half)
