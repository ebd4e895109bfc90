"""Layers that share a weight are packed together, or not at all.

A packed copy beside a float original would go stale as soon as the original is changed or trained.
"""

from itertools import chain
from typing import Any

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

# Where a tensor is held: a name for messages, and the module whose weight it is, if it is one.
Place = tuple[str, nn.Module | None]


def _places(survey: Survey) -> dict[object, list[Place]]:
    """By the tensor's `memory_key`."""
    hiding = {host.module for host in survey.hosts if host.hidden_layers}
    places: dict[object, list[Place]] = {}
    for module in (module for module in survey.modules if module not in hiding):
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None and not is_lazy(tensor):
                place = join(survey.modules[module][0], name), module if name == "weight" else None
                places.setdefault(memory_key(tensor), []).append(place)
    # An optimizer, and a recurrent module's own list, only mention the parameters.
    optimizers = (held for _, held in survey.held if isinstance(held, Optimizer))
    listed = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
    for name, held in survey.held:
        if isinstance(held, nn.Parameter) and id(held) not in listed and "_flat_weight" not in name:
            places.setdefault(memory_key(held), []).append((name, None))
    return places


def _can_join(other: FoundLayer, leader: FoundLayer, config: Any, selection: Selection) -> bool:
    if other.obstacle() or layout_of(other.layer) != layout_of(leader.layer):
        return False
    is_harmless = config.suits_tables or not isinstance(other.layer, nn.Embedding)
    return is_harmless or selection.asks_for(other) or selection.asks_for(leader)


def settle_ties(
    survey: Survey, selection: Selection, choices: dict[FoundLayer, Choice]
) -> dict[FoundLayer, str]:
    """Changes ``choices``, and returns the layers that are now left against the user's wish."""
    places = _places(survey)
    blocked: dict[FoundLayer, str] = {}
    chosen: dict[object, list[FoundLayer]] = {}
    for found, choice in choices.items():
        weight = found.layer._parameters.get("weight") if choice.config else None
        if weight is not None and len(places.get(memory_key(weight), ())) > 1:
            chosen.setdefault(memory_key(weight), []).append(found)
    for key, layers in chosen.items():
        leader = max(layers, key=lambda f: (selection.override_rank(f), selection.is_head(f)))
        tied = {name: module and survey.layer_for(module) for name, module in places[key]}
        for name, other in sorted(tied.items()):
            wish = selection.choose_for(other.layer, other.names).reason if other else None
            is_wished = wish in (EXCLUDED, OVERRIDDEN, ADAPTER)
            if is_wished or not (
                other and _can_join(other, leader, choices[leader].config, selection)
            ):
                reason = f"its weight is tied to {name}, which stays float"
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
