"""Turns a converted model back into a float one."""

from collections.abc import Iterable

import torch
from torch import nn

from ..display.progress import progress
from ..layers.packed import PackedModule
from .copying import copy_model, memory_key
from .finding import REASON, FoundLayer, Survey
from .roles import take_back_roles
from .swapping import replace_module


def _float_weight(layer: PackedModule) -> nn.Parameter:
    """In the float layer's orientation. A tied parameter serves if it has not changed since."""
    tied = None if layer._loads_transposed else layer.tied_parameter()
    if isinstance(tied, nn.Parameter) and (
        tied.is_meta
        or torch.equal(layer.config.repack(layer.plain(tied), layer.packed), layer.packed)
    ):
        return tied
    values = layer.unpacked_weight()
    values = values.t().contiguous() if layer._loads_transposed else values
    return nn.Parameter(values, not layer._was_frozen)


def restore_layers(survey: Survey, layers: Iterable[FoundLayer]) -> nn.Module:
    """Puts float layers in the place of those that are packed, and returns the root."""
    root, held = survey.model, survey.held_modules
    weights: dict[object, nn.Parameter] = {}
    for found in progress([found for found in layers if found.packed], "Unpacking"):
        layer = found.packed
        key = memory_key(layer.packed), layer._loads_transposed
        if key not in weights:
            weights[key] = _float_weight(layer)
        restored = found.kind.restore(layer, weights[key])
        root = replace_module(root, found.names, restored, layer in held)
    return root


def to_float(model: nn.Module) -> nn.Module:
    """A copy of ``model`` with its original classes and state-dict keys.

    Each packed layer becomes a float one that holds the values that its weight stands for. Weights
    that were tied are tied again.
    """
    original = Survey(model)
    packed = [found.packed.packed for found in original.layers if found.packed]
    survey = Survey(copy_model(original, {id(tensor): tensor for tensor in packed}))
    take_back_roles(survey.model)
    root, held = restore_layers(survey, survey.layers), survey.held_modules
    # Innermost first, while the names still lead to them.
    for host in reversed(survey.hosts):
        root = replace_module(root, host.names, host.kind.close(host.module), host.module in held)
        host.kind.finish(root.get_submodule(host.names[0]))
    for module in root.modules():
        vars(module).pop(REASON, None)
    return root
