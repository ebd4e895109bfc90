"""Turns a converted model back into a float one."""

from torch import Tensor, nn

from ..display.progress import progress
from .copying import copy_model, memory_key
from .finding import REASON, Survey
from .swapping import replace_module


def to_float(model: nn.Module) -> nn.Module:
    """A copy of ``model`` with its original classes and state-dict keys.

    Each packed layer becomes a float one that holds the values that its weight stands for. Weights
    that were tied are tied again.
    """
    original = Survey(model)
    packed = [found.packed.packed for found in original.layers if found.packed]
    survey = Survey(copy_model(original, {id(tensor): tensor for tensor in packed}))
    root = survey.model
    held = {found for _, found in survey.held if isinstance(found, nn.Module)}
    weights: dict[object, Tensor] = {}
    for found in progress([found for found in survey.layers if found.packed], "Unpacking"):
        layer = found.packed
        key = memory_key(layer.packed)
        if key not in weights:
            tied = layer.tied_parameter()
            weights[key] = nn.Parameter(layer.unpacked_weight()) if tied is None else tied
        root = replace_module(
            root, found.names, found.kind.restore(layer, weights[key]), layer in held
        )
    # Innermost first, while the names still lead to them.
    for host in reversed(survey.hosts):
        root = replace_module(root, host.names, host.kind.close(host.module), host.module in held)
        host.kind.finish(root.get_submodule(host.names[0]))
    for module in root.modules():
        vars(module).pop(REASON, None)
    return root
