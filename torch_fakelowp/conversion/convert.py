"""Converts a whole model: find its layers, plan, then build and swap each."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ..layers.exact_attention import ATTENTION
from ..layers.linear import layer_type_for
from ..schemes import Config, Int8Config
from .calibration.batches import read_batches
from .calibration.observing import observable_copy
from .calibration.rounding import check_calibration_is_used, round_with_calibration
from .decision import Decision, act_on
from .finding import Survey
from .kinds import EVERY_KIND
from .roles import choose_roles
from .selection import Patterns, Selection, unserved


def _checked_kinds(kinds: Iterable[str], config: Config) -> Collection[str]:
    if kinds == "all":
        return EVERY_KIND
    named = [kinds] if isinstance(kinds, str) or not isinstance(kinds, Iterable) else list(kinds)
    if not named or any(kind not in EVERY_KIND for kind in named):
        choices = ", ".join(map(repr, EVERY_KIND))
        raise ValueError(f"kinds is {kinds!r}, expected 'all' or a collection of {choices}")
    for kind in named:
        if kind not in config.kinds:
            raise ValueError(f'{unserved(config, kind)}; under kinds="all" it would be left')
    return named


def _decide(survey: Survey, selection: Selection, kinds: Collection[str]) -> Decision:
    def why_left(module: nn.Module, names: list[str]) -> str | None:
        choice = selection.choose_for(module, names)
        if choice.config is None or ATTENTION in choice.config.kinds:
            return choice.reason
        return unserved(choice.config, ATTENTION)

    roles = choose_roles(survey, {ATTENTION}.intersection(kinds), why_left)
    decision = Decision(survey, selection, roles=roles)
    decision.settle_layers(selection.choose)
    return decision


def convert(
    model: nn.Module,
    config: Config = Int8Config(),  # noqa: B008
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    overrides: Mapping[str, Config | None] | None = None,
    inplace: bool = False,
    kinds: Iterable[str] = ("linear",),
    calibration: Iterable[Any] | None = None,
) -> nn.Module:
    """Returns ``model`` with its layers replaced by ours, one for one.

    Patterns are ``fnmatchcase`` over qualified module names, and a matched parent selects its
    children. Under integer configs a language model's head stays float, unless ``include``
    or ``overrides`` spells out its name, or ``kinds`` has ``"embedding"``.

    Args:
        config: the scheme, and its options.
        include: patterns; if given, only these layers and overridden ones are converted.
        exclude: patterns of layers to leave. It beats the other two.
        overrides: a config for each pattern, or ``None`` to leave it. The last match wins.
        inplace: change ``model`` itself, freeing each float weight on the way. Otherwise the
            result shares no tensor with it.
        kinds: ``"all"``, or some of ``"linear"``, ``"embedding"``, ``"conv"``,
            ``"recurrent"``, ``"experts"`` and ``"attention"``.
        calibration: batches of real inputs, as for `prune`, with which `Int4Config` rounds better.
    """
    for chosen in (config, *(c for c in (overrides or {}).values() if c is not None)):
        layer_type_for(chosen)
    wanted = _checked_kinds(kinds, config)
    batches = None if calibration is None else read_batches("calibration", calibration)

    def decide() -> Decision:
        survey = Survey(model, {"linear", *wanted})
        selection = Selection(survey, config, include, exclude, overrides, wanted)
        decision = _decide(survey, selection, wanted)
        if batches:
            check_calibration_is_used(decision)
            observed = observable_copy(model, {"linear", *wanted})
            decision.advice = round_with_calibration(decision, observed, batches)
        return decision

    return act_on("convert", decide, inplace)
