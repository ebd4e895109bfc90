"""Turns a converted model back into a float one."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..display.progress import progress
from .copying import copy_model, memory_key
from .finding import REASON, FoundLayer, Survey
from .roles import take_back_roles
from .states import stop_following_states
from .swapping import replace_module


def restore_layers(survey: Survey, layers: Iterable[FoundLayer]) -> nn.Module:
    """Puts float layers in the place of those that are packed, and returns the root."""
    root, held = survey.model, survey.held_modules
    weights: dict[object, nn.Parameter] = {}
    for found in progress([found for found in layers if found.packed], "Unpacking"):
        layer = found.packed
        key = memory_key(layer.packed), layer.spec.layout
        if key not in weights:
            weights[key] = nn.Parameter(layer.unpacked_weight(), not layer._was_frozen)
        restored = found.kind.restore(layer, weights[key])
        root = replace_module(root, found.names, restored, layer in held)
    return root


def forget_folder(config: Any) -> None:
    """A config of transformers lists the packed layers of the folder that it was last in."""
    if not hasattr(config, "sub_configs"):
        return
    stored = vars(config).get("quantization_config")
    if isinstance(stored, dict) and stored.get("quant_method") == "torch_fakelowp":
        del config.quantization_config
        vars(config).pop("transformers_weights", None)
    for name in config.sub_configs:
        forget_folder(getattr(config, name, None))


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
        stop_following_states(module)
        forget_folder(vars(module).get("config"))
    return root
