"""Makes float layers trainable under a scheme.

This is a role, which is given once a model has its weights. So a file holds the float model's keys.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..layers.experts import ExpertsLinear
from ..layers.trainable.layer import Trainable, TrainableExperts
from ..layers.trainable.loans import lend
from ..schemes import config_from_dict
from .finding import REASON, FoundLayer, Survey
from .freezing import script_as_frozen
from .kinds import EVERY_KIND
from .planning import Swap, hosts_to_open
from .swapping import open_host


def why_untrainable(found: FoundLayer) -> str | None:
    owner = found.hidden_in.module if found.hidden_in else found.layer
    if next(owner.parameters(), None) is not None:
        return None
    return "it has no float weight to train; convert it, and take to_float() of the result first"


def trainable_role(swaps: Mapping[FoundLayer, Swap]) -> dict[str, Any]:
    """Each layer with its config, and each host that will lend its parameters with ``None``."""
    lenders = (found.hidden_in.names[0] for found in swaps if found.hidden_in)
    return dict.fromkeys(lenders) | {f.name: swap.config.to_dict() for f, swap in swaps.items()}


def make_trainable(model: nn.Module, role: Mapping[str, Any]) -> None:
    survey = Survey(model, EVERY_KIND)
    layers = [found for found in survey.layers if role.get(found.name) and not found.config]
    for found in layers:
        if obstacle := found.obstacle():
            raise ValueError(f"layer {found.name!r} cannot be converted: {obstacle}")
    for host in hosts_to_open(survey, layers):
        sources = host.kind.sources(host.module) if host.hidden_layers else {}
        before = dict(host.module.named_parameters(remove_duplicate=False))
        open_host(model, host.kind, host.names, is_held=True)
        if sources:
            lend(host.module, before, sources)
    for found in layers:
        layer: Any = model.get_submodule(found.name)
        (TrainableExperts if isinstance(layer, ExpertsLinear) else Trainable)._take_over(layer)
        vars(layer).pop(REASON, None)
        layer._name = found.name
        layer._configure(config_from_dict(role[found.name]))
    script_as_frozen(model)
