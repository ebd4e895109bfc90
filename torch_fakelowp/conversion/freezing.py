"""Turns trainable layers into packed ones with the same bits."""

import sys
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..exactness.graphs import SCRIPT_HOOK
from ..layers.trainable.layer import CANNOT_SCRIPT, Trainable
from ..layers.trainable.loans import end_loans
from ..program.runner import is_fused, prepare_script, runner_of
from .copying import copy_model
from .finding import FoundLayer, Survey
from .planning import Plan, Swap, weights_to_drop
from .swapping import carry_out, finish_hosts, marked_until_done


def trains(model: nn.Module) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(m, Trainable) for m in model.modules())


def _alias_of(weight: Tensor) -> nn.Parameter:
    """Another parameter on the same memory, which the copy of a layer may adopt and release."""
    with torch._C.DisableTorchFunctionSubclass():
        return nn.Parameter(weight.detach(), weight.requires_grad)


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
        model = copy_model(survey, {id(w): _alias_of(w) for w in weights_to_drop(survey, swaps)})
    with marked_until_done(model):
        for swap in plan.swaps:
            model.get_submodule(swap.names[0])._hand_back()
        for _, names in plan.hosts:
            end_loans(model.get_submodule(names[0]))
        model = carry_out(plan, model, packed)
        finish_hosts(plan, model)
    for module in model.modules():
        if SCRIPT_HOOK in vars(module) and not trains(module):
            del vars(module)[SCRIPT_HOOK]
            if runner := runner_of(module):
                vars(module)[SCRIPT_HOOK] = runner.prepare_script
    return model


def frozen(model: nn.Module) -> nn.Module:
    """``model`` itself if it has no trainable layer, and otherwise a frozen copy."""
    survey = Survey(model)
    layers = [found for found in survey.layers if found.trainable]
    return freeze(survey, layers, inplace=False) if layers else model


def _frozen_for_script(model: nn.Module) -> nn.Module:
    """torch recurses into a module's parts, and stores what they return in the user's own module.

    So only the outermost module can answer with a copy.
    """
    is_part = sys._getframe(1).f_code is sys._getframe(2).f_code
    if is_part and trains(model):
        raise RuntimeError(CANNOT_SCRIPT)
    model = frozen(model)
    return prepare_script(model) if is_fused(model) else model


def script_as_frozen(model: nn.Module) -> None:
    vars(model)[SCRIPT_HOOK] = partial(_frozen_for_script, model)
