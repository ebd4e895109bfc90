"""Converts a whole model: find its layers, plan, then build and swap each."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from ..layers.attention_products import emulates_attention
from ..layers.emulated_attention import ATTENTION
from ..layers.linear import layer_type_for
from ..schemes import Config, Int8Config
from .calibration.batches import read_batches
from .calibration.observing import observable_copy
from .calibration.rounding import check_calibration_is_used, round_with_calibration
from .choices import Chooser
from .copying import memory_key
from .decision import Decision, act_on
from .finding import FoundLayer, Survey
from .freezing import freeze, trains
from .kinds import EVERY_KIND
from .roles import choose_roles
from .selection import Patterns, Selection, unserved


def checked_kinds(kinds: Iterable[str], config: Config) -> Collection[str]:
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


def _decide(
    survey: Survey, selection: Selection, kinds: Collection[str], trainable: bool, is_chosen: bool
) -> Decision:
    def attention_entry(module: nn.Module, names: list[str]) -> str | dict[str, Any] | None:
        choice = selection.choose_for(module, names)
        if choice.config is None:
            return choice.reason
        if ATTENTION not in choice.config.kinds:
            return unserved(choice.config, ATTENTION)
        return choice.config.to_dict() if emulates_attention(choice.config) else None

    is_named = kinds is not EVERY_KIND
    roles = choose_roles(survey, {ATTENTION}.intersection(kinds), attention_entry, is_named)
    decision = Decision(survey, selection, roles=roles, trainable=trainable, is_chosen=is_chosen)
    # A trainable layer stays dense, since a sparse one would never learn its zeros.
    decision.settle_layers(
        Chooser(survey, selection, fuses=False, sparse=not trainable).choose
        if is_chosen
        else selection.choose
    )
    return decision


def _layers_to_freeze(survey: Survey, selection: Selection, is_chosen: bool) -> list[FoundLayer]:
    """Each keeps its own config, so the call may repeat that or give none."""
    layers = []
    for found in (found for found in survey.layers if found.trainable):
        if all(map(selection.is_left_out, found.names)):
            continue
        asked = selection.choose_for(found.layer, found.names).config
        is_asked = not is_chosen or selection.override_rank(found) >= 0
        if is_asked and asked not in (None, found.config):
            raise ValueError(
                f"layer {found.name!r} is trainable under {found.config}, and not under {asked}. "
                "Freeze it as it is with convert(model), or convert its to_float()"
            )
        layers.append(found)
    if not layers:
        raise ValueError("convert found no layer to freeze; the patterns leave all trainable ones")
    # A tied pair is frozen together.
    weights = {memory_key(found.stored_weight()) for found in layers}
    return [f for f in survey.layers if f.trainable and memory_key(f.stored_weight()) in weights]


def convert(
    model: nn.Module,
    config: Config | None = None,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    overrides: Mapping[str, Config | None] | None = None,
    inplace: bool = False,
    kinds: Iterable[str] = ("linear",),
    calibration: Iterable[Any] | None = None,
    trainable: bool = False,
) -> nn.Module:
    """Returns ``model`` with its layers replaced by ours, one for one.

    Patterns are ``fnmatchcase`` over qualified module names, and a matched parent selects its
    children. Under integer configs a language model's head stays float, unless ``include``
    or ``overrides`` spells out its name, or ``kinds`` has ``"embedding"``.

    Args:
        config: the scheme, and its options. Without it, each layer gets what `optimize` would
            choose, which is mostly ``Int8Config()``.
        include: patterns; if given, only these layers and overridden ones are converted.
        exclude: patterns of layers to leave. It beats the other two.
        overrides: a config for each pattern, or ``None`` to leave it. The last match wins.
        inplace: change ``model`` itself, freeing each float weight on the way. Otherwise the
            result shares no tensor with it.
        kinds: ``"all"``, or some of ``"linear"``, ``"embedding"``, ``"conv"``,
            ``"recurrent"``, ``"experts"`` and ``"attention"``.
        calibration: batches of real inputs, as for `prune`, with which `Int4Config` rounds better.
        trainable: keep the float weights as parameters, and compute with their packed forms.
            Converting the result again, without this, freezes it and changes nothing else.
    """
    is_chosen, config = config is None, Int8Config() if config is None else config
    if overrides and not isinstance(overrides, Mapping):
        raise TypeError(f"overrides is {overrides!r}, expected a mapping from patterns to configs")
    for chosen in (config, *(c for c in (overrides or {}).values() if c is not None)):
        layer_type_for(chosen)
    wanted = checked_kinds(kinds, config)
    batches = None if calibration is None else read_batches("calibration", calibration)
    if type(trainable) is not bool:
        raise TypeError(f"trainable is {trainable!r}, expected True or False")
    if batches and (trainable or trains(model)):
        raise ValueError(
            "calibration was given, but a trainable layer is rounded without it, and freezing "
            "keeps its bits; to calibrate after training, convert to_float(model)"
        )
    if not trainable and trains(model):
        survey = Survey(model)
        selection = Selection(survey, config, include, exclude, overrides)
        return freeze(survey, _layers_to_freeze(survey, selection, is_chosen), inplace)

    def decide() -> Decision:
        survey = Survey(model, {"linear", *wanted})
        selection = Selection(survey, config, include, exclude, overrides, wanted)
        decision = _decide(survey, selection, wanted, trainable, is_chosen)
        if batches:
            check_calibration_is_used(decision)
            observed = observable_copy(model, {"linear", *wanted})
            decision.advice = round_with_calibration(decision, observed, batches)
        return decision

    return act_on("convert", decide, inplace)
