"""What `convert` and `optimize` share: a decision about each layer, and acting on it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..display.tables import printable
from ..layers.trainable.layer import TRAINABLE, Trainable
from .copying import copy_model
from .finding import FoundLayer, Survey
from .leftovers import mostly_float_message
from .planning import Plan, Swap, having, weights_to_drop
from .roles import Roles, give_roles
from .selection import Choice, Selection
from .states import follow_states
from .swapping import PackedWeights, build_layer, carry_out, finish_hosts, marked_until_done
from .ties import settle_ties
from .trainable import trainable_role, why_untrainable

_USERS_FRAME = 4  # as a ``stacklevel``, from a function that `act_on` calls


def _listed(reasons: Mapping[FoundLayer, str]) -> str:
    lines = [
        f"\n  {printable(found.name) or 'the model'}: {reason}" for found, reason in reasons.items()
    ]
    return "".join(lines[:5]) + (f"\n  and {len(lines) - 5} more" if len(lines) > 5 else "")


@dataclass
class Decision:
    survey: Survey
    selection: Selection
    swaps: dict[FoundLayer, Swap] = field(default_factory=dict)
    # Why each other float layer is left, and why a layer gets an unusual config.
    reasons: dict[FoundLayer, str] = field(default_factory=dict)
    blocked: dict[FoundLayer, str] = field(default_factory=dict)  # those left against the wish
    roles: Roles = field(default_factory=dict)
    packed: PackedWeights = field(default_factory=dict)  # the weights that are packed already
    advice: str | None = None  # a warning, as words that can follow the verb
    trainable: bool = False  # the layers of `swaps` keep their float weights
    is_chosen: bool = False  # the schemes are our choice, and not the user's

    def _obstacle(self, found: FoundLayer) -> str | None:
        return found.obstacle() or (why_untrainable(found) if self.trainable else None)

    def settle_layers(self, choose: Callable[[FoundLayer], Choice]) -> None:
        choices = {found: choose(found) for found in self.survey.layers if not found.config}
        for found, choice in choices.items():
            if choice.config is not None and (obstacle := self._obstacle(found)):
                choices[found], self.blocked[found] = Choice(None, obstacle), obstacle
        self.blocked |= settle_ties(self.survey, self.selection, choices)
        for found, choice in choices.items():
            if choice.config is not None:
                self.swaps[found] = Swap.of(found, choice.config)
            if choice.reason is not None:
                self.reasons[found] = choice.reason


def _report(verb: str, decision: Decision) -> None:
    has_roles = any(having(decision.roles, role) for role in decision.roles)
    if not decision.swaps and not has_roles:
        done = sum(found.config is not None for found in decision.survey.layers)
        already = f"; {done} are converted already" if done else ""
        already += "; to train those, convert to_float(model)" * bool(done and decision.trainable)
        raise ValueError(f"{verb} found no layer to convert{already}" + _listed(decision.reasons))
    if decision.advice:
        warnings.warn(f"{verb} {decision.advice}", stacklevel=_USERS_FRAME)
    if decision.blocked:
        message = f"{verb} left {len(decision.blocked)} layer(s) in float; summary() lists all"
        warnings.warn(message + _listed(decision.blocked), stacklevel=_USERS_FRAME)
    left = {found: why for found, why in decision.reasons.items() if found not in decision.swaps}
    if advice := mostly_float_message(decision.survey, decision.selection, decision.swaps, left):
        warnings.warn(f"{verb} {advice}", stacklevel=_USERS_FRAME)


def _pack_doubtful_weights(swaps: Mapping[FoundLayer, Swap], packed: PackedWeights) -> None:
    """Packs the few weights that a scheme might refuse, before any layer is replaced."""
    for found, swap in swaps.items():
        if swap.weight_key not in packed and not swap.config.surely_packs(found.read().weight):
            build_layer(found.layer, swap, packed)


def _pass_on_advice(model: nn.Module, converted: list[str]) -> None:
    names_by_advice: dict[str, list[str]] = {}
    for name in converted:
        layer: Any = model.get_submodule(name)
        if advice := layer._advice() if isinstance(layer, Trainable) else layer.advice():
            names_by_advice.setdefault(advice, []).append(name)
    for advice, names in names_by_advice.items():
        others = f", like {len(names) - 1} more," if len(names) > 1 else ""
        subject = f"layer {names[0]!r}" if names[0] else "the layer"
        warnings.warn(f"{subject}{others} {advice}", stacklevel=_USERS_FRAME)


def act_on(verb: str, decide: Callable[[], Decision], inplace: bool) -> nn.Module:
    """Takes a function, since a caller that held the decision would keep the float layers alive."""
    decision = decide()
    _report(verb, decision)
    survey, swaps, packed = decision.survey, decision.swaps, decision.packed
    converted = [found.name for found in swaps]
    if decision.trainable and swaps:
        _pack_doubtful_weights(swaps, {})
        decision.roles[TRAINABLE], swaps = trainable_role(swaps), {}
    plan = Plan(survey, swaps, decision.reasons, roles=decision.roles)
    model, is_chosen = survey.model, decision.is_chosen
    has_ties = len({swap.weight_key for swap in swaps.values()}) < len(swaps)
    if inplace:
        _pack_doubtful_weights(swaps, packed)
    else:
        model = copy_model(
            survey, {id(weight): weight for weight in weights_to_drop(survey, swaps)}
        )
    del decision, survey, swaps
    with marked_until_done(model):
        converted_model = carry_out(plan, model, packed)
        finish_hosts(plan, converted_model)
        give_roles(converted_model, plan.roles)
    model = converted_model
    if plan.swaps and (is_chosen or has_ties):
        follow_states(model, is_chosen)
    _pass_on_advice(model, converted)
    return model
