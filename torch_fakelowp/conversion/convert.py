"""Converts a whole model."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

from torch import Tensor, nn

from ..layers.float_layers import is_dynamically_quantized, read_weight
from ..layers.linear import layer_type_for
from ..layers.packed_linear import PackedLinear
from ..schemes.configs import Config, Int8Config
from .finding import FoundLayer, find_layers
from .selection import Patterns, Selection
from .swapping import (
    Replacement,
    build_layer,
    copy_model,
    memory_key,
    progress,
    record_reasons,
    replace_layers,
)


@dataclass
class _Plan:
    """Holds names, not layers, so that replacing a layer frees it."""

    replacements: list[Replacement] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    blocked: list[str] = field(default_factory=list)


def _weight_key(site: FoundLayer) -> object:
    if is_dynamically_quantized(site.layer):
        return None
    weight = site.layer.get_parameter("weight")
    return memory_key(weight), read_weight(site.layer).weight.stride()


def _make_plan(model: nn.Module, selection: Selection) -> _Plan:
    plan = _Plan()
    for site in find_layers(model):
        if site.converted:
            continue
        choice = selection.choose(site.names)
        if choice.config is None:
            plan.reasons[site.name] = str(choice.reason)
        elif obstacle := site.obstacle():
            plan.reasons[site.name] = obstacle
            plan.blocked.append(site.name)
        else:
            plan.replacements.append(
                Replacement(site.names, choice.config, weight_key=_weight_key(site))
            )
    return plan


def _listed(plan: _Plan, names: list[str]) -> str:
    lines = [f"\n  {name or 'the model'}: {plan.reasons[name]}" for name in names[:5]]
    return "".join(lines) + (f"\n  and {len(names) - 5} more" if len(names) > 5 else "")


def _planned_sites(model: nn.Module, plan: _Plan) -> list[tuple[FoundLayer, Replacement]]:
    sites = {site.name: site for site in find_layers(model)}
    return [(sites[replacement.names[0]], replacement) for replacement in plan.replacements]


def _rehearse(model: nn.Module, plan: _Plan) -> None:
    """Packs each weight and drops the result, so that a bad one fails before any is replaced."""
    for site, replacement in progress(_planned_sites(model, plan), "Checking"):
        build_layer(site.layer, replacement)


def _weights_to_drop(model: nn.Module, plan: _Plan) -> list[Tensor]:
    """The float weights that nothing will hold once the plan has been carried out."""
    holders = Counter(
        tensor
        for module in model.modules()
        for tensor in chain(module._parameters.values(), module._buffers.values())
    )
    dropped: set[tuple[nn.Module, Tensor]] = set()
    for site, _ in _planned_sites(model, plan):
        weight = site.layer._parameters.get("weight")
        if site.attention is not None and weight not in holders:  # a third of the fused weight
            dropped.add((site.attention, site.attention.in_proj_weight))
        elif weight is not None:
            dropped.add((site.layer, weight))
    holders.subtract(weight for _, weight in dropped)
    return [weight for _, weight in dropped if holders[weight] == 0]


def _pass_on_advice(model: nn.Module, plan: _Plan) -> None:
    names_by_advice: dict[str, list[str]] = {}
    for site, _ in _planned_sites(model, plan):
        if isinstance(site.layer, PackedLinear) and (advice := site.layer._advice()):
            names_by_advice.setdefault(advice, []).append(site.name)
    for advice, names in names_by_advice.items():
        others = f", like {len(names) - 1} more," if len(names) > 1 else ""
        warnings.warn(f"layer {names[0]!r}{others} {advice}", stacklevel=3)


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
    plan = _make_plan(model, Selection(model, config, include, exclude, overrides))
    if not plan.replacements:
        raise ValueError("convert found no layer to convert" + _listed(plan, list(plan.reasons)))
    if plan.blocked:
        message = f"convert left {len(plan.blocked)} layer(s) in float; summary() lists all"
        warnings.warn(message + _listed(plan, plan.blocked), stacklevel=2)
    if inplace:
        _rehearse(model, plan)
    else:
        model = copy_model(model, {id(weight): weight for weight in _weights_to_drop(model, plan)})
    model = replace_layers(model, plan.replacements)
    record_reasons(model, plan.reasons)
    _pass_on_advice(model, plan)
    return model
