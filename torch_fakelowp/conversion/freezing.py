"""Turns trainable layers into packed ones with the same bits."""

from collections.abc import Collection
from typing import Any

from torch import nn

from ..layers.trainable.loans import end_loans
from .copying import copy_model
from .finding import FoundLayer, Survey
from .planning import Plan, Swap, weights_to_drop
from .swapping import carry_out, finish_hosts


def freeze(survey: Survey, layers: Collection[FoundLayer], inplace: bool) -> nn.Module:
    trainable: dict[FoundLayer, Any] = {found: found.trainable for found in layers}
    swaps = {found: Swap.of(found, layer.config) for found, layer in trainable.items()}
    # Whatever can fail comes before the first change.
    plan = Plan(survey, swaps, {})
    packed = {
        swaps[found].weight_key: layer._packed().clone()
        for found, layer in trainable.items()
        if not layer._owner().is_meta
    }
    model: Any = survey.model
    if not inplace:
        model = copy_model(survey, {id(w): w for w in weights_to_drop(survey, swaps)})
    for swap in plan.swaps:
        model.get_submodule(swap.names[0])._hand_back()
    for _, names in plan.hosts:
        end_loans(model.get_submodule(names[0]))
    model = carry_out(plan, model, packed)
    finish_hosts(plan, model)
    return model


def frozen(model: nn.Module) -> nn.Module:
    """``model`` itself if it has no trainable layer, and otherwise a frozen copy."""
    survey = Survey(model)
    layers = [found for found in survey.layers if found.trainable]
    return freeze(survey, layers, inplace=False) if layers else model
