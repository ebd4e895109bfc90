"""Layers that share a weight are packed together, or not at all.

A packed copy beside a float original would go stale as soon as the original is changed or trained.
"""

import math
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..layers.float_layers import layout_of
from ..layers.packed import PackedModule
from ..layers.weight.tensor import PackedWeight
from .copying import memory_key
from .finding import FoundLayer, Survey, join
from .kinds import LAYER_KINDS
from .planning import Swap
from .selection import ADAPTER, EXCLUDED, OVERRIDDEN, Choice, Selection
from .swapping import build_layer, replace_module


class _Place(NamedTuple):
    tensor: Tensor
    name: str  # for messages
    layer: nn.Module | None  # whose weight it is, if it is one


def _places(survey: Survey) -> Iterator[_Place]:
    parts = (part for host in survey.hosts if host.hidden_layers for part in host.module.modules())
    hiding = {part for part in parts if survey.layer_for(part) is None}
    for module, names in survey.modules.items():
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and not is_lazy(tensor) and module not in hiding:
                yield _Place(tensor, join(names[0], name), module if name == "weight" else None)
    # An optimizer, and a recurrent module's own list, only mention the parameters.
    optimizers = (held for _, held in survey.held if isinstance(held, Optimizer))
    listed = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    for name, held in survey.held:
        if isinstance(held, nn.Parameter) and id(held) not in listed and "_flat_weight" not in name:
            yield _Place(held, name, None)


def _span_of(tensor: Tensor) -> tuple[int, int]:
    """Its first and last byte. A tensor without memory gets a span that only it has."""
    if not isinstance(memory_key(tensor), tuple) or isinstance(tensor, PackedWeight):
        return -id(tensor), -id(tensor)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _only_interleave(tensors: list[Tensor]) -> bool:
    """As do the columns of a fused weight that was split."""
    if len({memory_key(t) for t in tensors}) < len(tensors) or len({t.dtype for t in tensors}) > 1:
        return False
    start, size = tensors[0].data_ptr(), tensors[0].element_size()
    taken = torch.zeros(
        (max(_span_of(t)[1] for t in tensors) - start) // size + 1, dtype=torch.bool
    )
    for tensor in tensors:
        taken.as_strided(tensor.shape, tensor.stride(), (tensor.data_ptr() - start) // size).fill_(
            1
        )
    return int(taken.count_nonzero()) == sum(tensor.numel() for tensor in tensors)


def _ties(survey: Survey) -> list[list[_Place]]:
    """The places whose tensors overlap, as a weight does with its transpose or a slice of it."""
    groups: list[list[_Place]] = []
    end = -math.inf
    for span, place in sorted(
        ((_span_of(p.tensor), p) for p in _places(survey)), key=itemgetter(0)
    ):
        if span[0] > end:
            groups.append([])
        groups[-1].append(place)
        end = max(end, span[1])
    return [g for g in groups if len(g) > 1 and not _only_interleave([p.tensor for p in g])]


def _can_join(other: FoundLayer, leader: FoundLayer, config: Any, selection: Selection) -> bool:
    if other.obstacle() or Swap.of(other, config).weight_key != Swap.of(leader, config).weight_key:
        return False
    # A scheme that would spoil a table takes one along only if the user asks for that.
    is_harmless = config.suits_tables or not isinstance(other.layer, nn.Embedding)
    return is_harmless or selection.asks_for(other) or selection.asks_for(leader)


def settle_ties(
    survey: Survey, selection: Selection, choices: dict[FoundLayer, Choice]
) -> dict[FoundLayer, str]:
    """Changes ``choices``, and returns the layers that are now left against the user's wish."""
    chosen = {found.layer: found for found, choice in choices.items() if choice.config}
    blocked: dict[FoundLayer, str] = {}
    for places in _ties(survey):
        if not (layers := [chosen[place.layer] for place in places if place.layer in chosen]):
            continue
        leader = max(layers, key=lambda f: (selection.override_rank(f), selection.is_head(f)))
        config = choices[leader].config
        tied = {p.name: None if p.layer is None else survey.layer_for(p.layer) for p in places}
        for name, other in tied.items():
            wish = selection.choose_for(other.layer, other.names).reason if other else None
            is_wished = wish in (EXCLUDED, OVERRIDDEN, ADAPTER)
            if is_wished or not (other and _can_join(other, leader, config, selection)):
                reason = f"it shares a weight with {name}, and they cannot be packed together"
                choices |= dict.fromkeys(layers, Choice(None, reason))
                blocked |= {} if is_wished else dict.fromkeys(layers, reason)
                break
        else:
            choices |= {other: choices[leader] for other in tied.values() if other}
    return blocked


def _pack_when_tied(module: nn.Module, name: str, weight: Tensor | None) -> None:
    """``head.weight = table.weight`` makes a float head a packed one, if the table is packed."""
    if name != "weight" or not isinstance(weight, PackedWeight) or not weight.is_whole():
        return
    kind = next((kind for kind in LAYER_KINDS if kind.matches(module)), None)
    spec = getattr(weight.source, "spec", None)
    if kind is None or spec is None or isinstance(module, PackedModule):
        return
    if reason := kind.obstacle(module) or (
        layout_of(module) != spec.layout and "is of another kind"
    ):
        raise ValueError(f"cannot tie this {type(module).__name__} to a packed weight: it {reason}")
    module._parameters["weight"] = nn.Parameter(weight.new_empty(spec.shape, device="meta"))
    swap = Swap([spec.name], kind, spec.config, weight_key=None)
    replace_module(module, [""], build_layer(module, swap, {None: weight.packed}), is_held=True)


register_module_parameter_registration_hook(_pack_when_tied)
