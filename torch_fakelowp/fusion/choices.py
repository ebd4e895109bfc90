"""What `optimize` decides beyond each layer's scheme: the roles, the groups, and four bits."""

import math

from torch import nn

from ..conversion.choices import Chooser
from ..conversion.decision import Decision
from ..conversion.finding import Survey
from ..conversion.fusing import roles_for_fusing
from ..conversion.groups import groups_among
from ..conversion.kinds import EVERY_KIND
from ..conversion.kinds.conv import CONV
from ..conversion.planning import Roles, Swap
from ..conversion.selection import Patterns, Selection
from ..program.runner import is_fused
from ..schemes import Int4Config, Int8Config
from .sensitive import sensitive_layers

_VOCABULARY = "a table or an output head, which would lose too much from 4 bits"


def _narrow_to_four_bits(decision: Decision) -> None:
    swaps = {
        found: swap
        for found, swap in decision.swaps.items()
        if swap.config.rotates and found.kind.name != CONV
    }
    tables = {
        swap.weight_key
        for found, swap in swaps.items()
        if (found.kind.name == "embedding" and not found.kind.by_row)
        or decision.selection.is_head(found)
    }
    sizes = {
        f.name: math.prod(f.sides())
        for f, swap in swaps.items()
        if swap.weight_key not in tables and not f.kind.by_row
    }
    sensitive = sensitive_layers(sizes)
    for found, swap in swaps.items():
        if reason := _VOCABULARY if swap.weight_key in tables else sensitive.get(found.name):
            decision.reasons[found] = reason
        else:
            decision.swaps[found] = Swap.of(found, Int4Config())


def decide(
    model: nn.Module,
    exclude: Patterns = None,
    bits: int = 8,
    attention: str = "int",
    sparse: bool = True,
) -> Decision:
    survey = Survey(model, EVERY_KIND)
    if any(found.trainable for found in survey.layers):
        raise ValueError(
            "the model has trainable layers; freeze them with convert(model), or optimize "
            "to_float(model)"
        )
    selection = Selection(survey, Int8Config(), exclude=exclude, kinds=EVERY_KIND)
    layers = {found.layer for found in survey.layers if not found.config}
    has_more = any(m._parameters and m not in layers for m in survey.modules)
    roles: Roles = {}
    decision = Decision(survey, selection, roles=roles, is_chosen=True)
    decision.settle_layers(Chooser(survey, selection, fuses=True, sparse=sparse).choose)
    # Otherwise there is nothing to do, which is an error.
    if decision.swaps or (has_more and not is_fused(model)):
        roles |= roles_for_fusing(attention)
    if bits == 4:
        _narrow_to_four_bits(decision)
    swaps = {found.name: swap for found, swap in decision.swaps.items()}
    for group in groups_among(
        found for found, swap in decision.swaps.items() if swap.config.rotates
    ):
        for name in group:
            swaps[name].group = group
    return decision
