"""Converts a whole model: find its layers, plan, then build and swap each."""

import warnings
from collections.abc import Mapping

from torch import nn

from ..display.tables import printable
from ..layers.linear import layer_type_for
from ..layers.packed import PackedModule
from ..schemes import Config, Int8Config
from .copying import copy_model
from .finding import FoundLayer, Survey
from .leftovers import mostly_float_message
from .planning import Plan, Swap, weights_to_drop
from .selection import Patterns, Selection
from .swapping import PackedWeights, build_layer, carry_out, finish_hosts


def _listed(reasons: Mapping[FoundLayer, str]) -> str:
    lines = [
        f"\n  {printable(found.name) or 'the model'}: {reason}" for found, reason in reasons.items()
    ]
    return "".join(lines[:5]) + (f"\n  and {len(lines) - 5} more" if len(lines) > 5 else "")


def _decide(
    survey: Survey, selection: Selection
) -> tuple[dict[FoundLayer, Swap], dict[FoundLayer, str]]:
    """The layers to replace, and why each other float layer is left."""
    swaps, reasons, blocked = {}, {}, {}
    for found in survey.layers:
        if found.packed:
            continue
        choice = selection.choose(found)
        if choice.config is None:
            reasons[found] = str(choice.reason)
        elif obstacle := found.obstacle():
            reasons[found] = blocked[found] = obstacle
        else:
            swaps[found] = Swap.of(found, choice.config)
    if not swaps:
        raise ValueError("convert found no layer to convert" + _listed(reasons))
    if blocked:
        message = f"convert left {len(blocked)} layer(s) in float; summary() lists all"
        warnings.warn(message + _listed(blocked), stacklevel=3)
    if leftovers := mostly_float_message(survey, selection, swaps, reasons):
        warnings.warn(leftovers, stacklevel=3)
    return swaps, reasons


def _pack_doubtful_weights(swaps: Mapping[FoundLayer, Swap]) -> PackedWeights:
    """Packs the few weights that a scheme might refuse, before any layer is replaced."""
    packed: PackedWeights = {}
    for found, swap in swaps.items():
        if not swap.config.surely_packs(found.read().weight):
            build_layer(found.layer, swap, packed)
    return packed


def _pass_on_advice(model: nn.Module, plan: Plan) -> None:
    names_by_advice: dict[str, list[str]] = {}
    for swap in plan.swaps:
        layer = model.get_submodule(swap.names[0])
        if isinstance(layer, PackedModule) and (advice := layer.advice()):
            names_by_advice.setdefault(advice, []).append(swap.names[0])
    for advice, names in names_by_advice.items():
        others = f", like {len(names) - 1} more," if len(names) > 1 else ""
        subject = f"layer {names[0]!r}" if names[0] else "the layer"
        warnings.warn(f"{subject}{others} {advice}", stacklevel=3)


def convert(
    model: nn.Module,
    config: Config = Int8Config(),  # noqa: B008
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    overrides: Mapping[str, Config | None] | None = None,
    inplace: bool = False,
) -> nn.Module:
    """Returns ``model`` with its linear layers replaced by ours.

    Patterns are ``fnmatchcase`` over qualified module names, and a matched parent selects its
    children. Under int8 and sparse configs a language model's head stays float, unless ``include``
    or ``overrides`` spells out its name.

    Args:
        config: the scheme, and its options.
        include: patterns; if given, only these layers and overridden ones are converted.
        exclude: patterns of layers to leave. It beats the other two.
        overrides: a config for each pattern, or ``None`` to leave it. The last match wins.
        inplace: change ``model`` itself, freeing each float weight on the way. Otherwise the
            result shares no tensor with it.
    """
    for chosen in (config, *(c for c in (overrides or {}).values() if c is not None)):
        layer_type_for(chosen)
    survey = Survey(model)
    swaps, reasons = _decide(survey, Selection(survey, config, include, exclude, overrides))
    plan = Plan(survey, swaps, reasons)
    packed = _pack_doubtful_weights(swaps) if inplace else {}
    if not inplace:
        model = copy_model(
            survey, {id(weight): weight for weight in weights_to_drop(survey, swaps)}
        )
    del survey, swaps, reasons  # they would keep the float layers alive
    model = carry_out(plan, model, packed)
    finish_hosts(plan, model)
    _pass_on_advice(model, plan)
    return model
