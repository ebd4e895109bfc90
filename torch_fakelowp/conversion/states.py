"""Lets ``load_state_dict`` change a layer's form to the one in which it was stored.

Where the schemes were our choice, another release may have chosen others. And layers that are tied
here may have been stored apart.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import loading
from ..layers.epilogue import Epilogue
from ..layers.packed import PackedModule
from ..native.description import describe
from ..schemes import Config
from .finding import FoundLayer, Survey, join
from .kinds import EVERY_KIND
from .planning import Plan, Swap
from .swapping import PackedWeights, carry_out, finish_hosts, replace_module


class Stored(NamedTuple):
    config: Config
    epilogue: Epilogue
    packed: Tensor


# Each gets the model after a state has been loaded. stored/states.py adds to it.
AFTER_LOADING: list[Callable[[nn.Module], None]] = []


def _stored_form(found: FoundLayer, state: Mapping[str, Any], prefix: str) -> Stored | None:
    """``None`` if it is stored in float, or with a fault, which loading will then report."""
    packed, options = (state.get(prefix + join(found.name, key)) for key in ("packed", "options"))
    if not (isinstance(packed, Tensor) and isinstance(options, Tensor)) or found.trainable:
        return None
    if not found.packed and found.obstacle():
        return None
    try:
        config, epilogue = loading.decode_options(options)
        header, layer = describe(packed, verify=True), found.packed
        sides = (layer.out_features, layer.in_features) if layer else found.sides()
        loading.check_shape("weight", (header.out_features, header.in_features), sides)
    except (ValueError, RuntimeError):
        return None
    return Stored(config, epilogue, packed)


def _to_rebuild(
    tied: list[FoundLayer], state: Mapping[str, Any], prefix: str, any_scheme: bool
) -> dict[FoundLayer, Stored | None]:
    """Of layers that share a weight. One that was stored in float has ``None``."""
    stored = {found: form for found in tied if (form := _stored_form(found, state, prefix))}
    if not stored:
        return {}
    in_float = [f for f in tied if f not in stored and prefix + join(f.name, "weight") in state]
    first = next(iter(stored.values()))
    if in_float or not all(torch.equal(first.packed, form.packed) for form in stored.values()):
        return {**dict.fromkeys(in_float), **stored}
    present = tied[0].config
    if first.config != present and (
        any_scheme or loading.is_earlier_default(first.config, present)
    ):
        return {found: stored.get(found, first) for found in tied}
    return {}


def _make_float(model: nn.Module, found: FoundLayer, device: str | None) -> None:
    """Its values are left for loading to fill in."""
    if layer := found.packed:
        blank = layer.weight.new_empty(layer.weight.shape, device=device)
        restored = found.kind.restore(layer, nn.Parameter(blank, not layer._was_frozen))
        replace_module(model, found.names, restored, is_held=True)


def take_stored_forms(
    any_scheme: bool, model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any
) -> None:
    by_weight: dict[int, list[FoundLayer]] = {}
    for found in Survey(model, EVERY_KIND).layers:
        by_weight.setdefault(id(found.packed.packed if found.packed else found), []).append(found)
    swaps: dict[str, Swap] = {}
    packed: PackedWeights = {}
    for tied in by_weight.values():
        owners: list[str] = []  # Layers whose stored bytes are equal stay tied.
        for found, form in _to_rebuild(tied, state, prefix, any_scheme).items():
            _make_float(model, found, "meta" if form else None)
            if form is None:
                continue
            owner = next((name for name in owners if torch.equal(packed[name], form.packed)), None)
            if owner is None:
                owners.append(owner := found.name)
                packed[owner] = form.packed.clone()
            swaps[found.name] = Swap(found.names, found.kind, form.config, owner, form.epilogue)
    if swaps:
        survey = Survey(model, EVERY_KIND)
        plan = Plan(survey, {f: swaps[f.name] for f in survey.layers if f.name in swaps}, {})
        finish_hosts(plan, carry_out(plan, model, packed))


def _after_loading(model: nn.Module, _keys: object) -> None:
    for finish in AFTER_LOADING:
        finish(model)


def follow_states(model: nn.Module, any_scheme: bool) -> None:
    if not isinstance(model, PackedModule):  # which sees to its own state
        any_scheme |= stop_following_states(model)
        model.register_load_state_dict_pre_hook(partial(take_stored_forms, any_scheme))
        model.register_load_state_dict_post_hook(_after_loading)


def stop_following_states(model: nn.Module) -> bool:
    """Returns whether the model took any scheme."""
    after = model._load_state_dict_post_hooks
    for key in [key for key, hook in after.items() if hook is _after_loading]:
        del after[key]
    hooks: Any = model._load_state_dict_pre_hooks
    for key, wrapped in hooks.items():
        if getattr(wrapped.hook, "func", None) is take_stored_forms:
            return hooks.pop(key).hook.args[0]
    return False
