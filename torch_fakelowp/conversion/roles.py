"""Decides which modules get a stand-in, lists those that have one, and puts them in place.

A role is what a stand-in does: "attention" or "trainable", and in stored models "exact". A
module that was considered for a role and left has the reason instead. The roles "mode" and
"integer_attention" need no stand-in.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

from torch import nn

from ..exactness.graphs import SCRIPT_HOOK
from ..layers.attention import MultiheadAttention
from ..layers.emulated_attention import (
    ATTENTION,
    looks_up_its_attention,
    why_unemulated,
    writes_out_attention,
)
from ..layers.exact_attention import ExactAttention, ExactMultiheadAttention
from ..layers.stand_ins import StandIn
from ..layers.trainable.layer import TRAINABLE
from ..layers.trainable.loans import LENDS, end_loans
from ..program.runner import is_fused, leave_mode_in, own_forward
from ..schemes import config_from_dict
from .finding import Survey
from .fusing import (
    INTEGERS,
    MODE,
    changes_of_attention,
    enter_mode,
    outermost_in_mode,
    set_attention,
)
from .kinds.attention import AttentionKind
from .planning import Roles
from .swapping import put
from .trainable import make_trainable

# Gives a module's stand-in, or the reason why it cannot have one, or None if it is of another sort.
Finder = Callable[[nn.Module], type[StandIn] | str | None]

_LEFT = "_fakelowp_left"


def find_attention(module: nn.Module) -> type[StandIn] | str | None:
    if not isinstance(module, nn.MultiheadAttention):
        return ExactAttention if looks_up_its_attention(module) else None
    obstacle = None if type(module) is MultiheadAttention else AttentionKind().obstacle(module)
    return obstacle.replace("its attention module", "it") if obstacle else ExactMultiheadAttention


# stored/roles.py adds "exact". Trainable layers need no finder, since they are chosen as packed
# ones are.
FINDERS: dict[str, Finder] = {ATTENTION: find_attention}
# stored/blocks.py adds a role that files have, with the one that took its place.
RENAMED: dict[str, str] = {}


def _can_emulate(module: nn.Module) -> bool:
    """Attention that an earlier conversion put on our operator, in float32."""
    return isinstance(module, StandIn) and module._role == ATTENTION and module._config() is None


def _attends_in_float(module: nn.Module) -> bool:
    if isinstance(module, StandIn):
        return _can_emulate(module)
    return writes_out_attention(type(module))


def _emulation_entry(
    module: nn.Module, name: str, entry: dict[str, Any], is_required: bool
) -> dict[str, Any] | str:
    """``entry``, or the reason why this attention cannot be emulated."""
    if reason := why_unemulated(module):
        raise ValueError(f"cannot emulate the attention {name!r}: {reason}")
    found = type(module) if _can_emulate(module) else find_attention(module)
    if own_forward(module) is not None:
        found = "it has a forward of its own"
    if isinstance(found, type):
        return entry
    reason = found or "it computes attention with code of its own, which cannot be emulated"
    if is_required:
        raise ValueError(
            f'cannot emulate the attention {name!r}: {reason}. Under kinds="all" it would be left'
        )
    return reason


def choose_roles(
    survey: Survey,
    wanted: Iterable[str],
    entry_for: Callable[[nn.Module, list[str]], Any],
    must_emulate: bool = False,
) -> Roles:
    """``entry_for`` is asked about each module that could have one of these roles."""
    roles: Roles = {}
    for role in wanted:
        for module, names in survey.modules.items():
            found = None if isinstance(module, StandIn) else FINDERS[role](module)
            if not (found or (role == ATTENTION and _attends_in_float(module))):
                continue
            entry = entry_for(module, names)
            if role == ATTENTION and isinstance(entry, dict):
                entry = _emulation_entry(module, names[0], entry, must_emulate)
            elif not found:
                continue
            elif isinstance(found, str) and not isinstance(entry, str):
                entry = found
            roles.setdefault(role, {})[names[0]] = entry
    return roles


def roles_of(survey: Survey) -> Roles:
    roles: Roles = {}
    for module, names in survey.modules.items():
        role, entry = vars(module).get(_LEFT, (None, None))
        if isinstance(module, StandIn):
            role, config = module._role, module._config()
            entry = config and config.to_dict()
        if role:
            roles.setdefault(role, {})[names[0]] = entry
        if LENDS in vars(module):
            roles.setdefault(TRAINABLE, {})[names[0]] = None
    if in_mode := list(outermost_in_mode(survey)):
        roles[MODE] = dict.fromkeys(in_mode)
    if changes := changes_of_attention(survey):
        roles[INTEGERS] = changes
    return roles


def checked_roles(stored: Mapping[str, object]) -> Roles:
    """For those that come from a file."""
    roles: Roles = {}
    for role, modules in stored.items():
        if role not in (*FINDERS, *RENAMED, TRAINABLE, MODE, INTEGERS):
            raise ValueError(f"the role {role!r} is unknown; it may be from a newer torch_fakelowp")
        if not isinstance(modules, dict) or {*map(type, modules.values())} - {
            str,
            dict,
            type(None),
        }:
            raise ValueError(f"the modules of the role {role!r} are malformed")
        for entry in modules.values():
            if isinstance(entry, dict):
                config_from_dict(entry)
        if role in RENAMED:
            modules = {name: None for name, entry in modules.items() if entry is None}
        roles.setdefault(RENAMED.get(role, role), {}).update(modules)
    return roles


def _is_stateless(module: nn.Module) -> bool:
    return next(chain(module.parameters(), module.buffers()), None) is None


def _places_in(model: nn.Module) -> dict[nn.Module, list[str]]:
    places: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        places.setdefault(module, []).append(name)
    return places


def _unshare_activations(model: nn.Module) -> None:
    """transformers gives one GELU object to many models, which must not change."""
    for module, names in _places_in(model).items():
        is_activation = type(module).__module__ in ("transformers.activations", nn.GELU.__module__)
        if is_activation and module is not model and not is_fused(module) and _is_stateless(module):
            put(model, names, copy.copy(module))


def give_roles(model: nn.Module, roles: Roles) -> None:
    """Once the model has its layers."""
    if TRAINABLE in roles:
        make_trainable(model, roles[TRAINABLE])
    modules = dict(model.named_modules(remove_duplicate=False))
    unfit = [name for name in roles.get(MODE, ()) if name not in modules]
    for name in roles.get(MODE, {}).keys() & modules.keys():
        _unshare_activations(modules[name])
        enter_mode(modules[name])
        set_attention(modules[name], False)
    for name in sorted(roles.get(INTEGERS, {}).keys() & modules.keys(), key=len):
        set_attention(modules[name], roles[INTEGERS][name] is None)
    modules = dict(model.named_modules(remove_duplicate=False))
    places = _places_in(model)
    for role in FINDERS:
        for name, entry in roles.get(role, {}).items():
            reason = entry if isinstance(entry, str) else None
            if name not in modules:
                unfit += [] if reason else [name]
                continue
            if isinstance(module := modules[name], StandIn):
                if isinstance(entry, dict) and _can_emulate(module):
                    module._configure(config_from_dict(entry))
                continue
            found = reason or FINDERS[role](module)
            if name and _is_stateless(module):
                put(model, places[module], module := copy.copy(module))
            if isinstance(found, type):
                vars(module).pop(_LEFT, None)
                found._take_over(module)
                if isinstance(entry, dict):
                    module._configure(config_from_dict(entry))
            elif reason is not None:
                vars(module)[_LEFT] = role, reason
            else:
                unfit.append(name)
    if unfit:
        warnings.warn(
            f"{len(unfit)} module(s), such as {unfit[0]!r}, differ from the saved model's and run "
            "their own code, so the results' last bits may differ too",
            stacklevel=3,
        )


def take_back_roles(model: nn.Module) -> None:
    for module in list(model.modules()):
        vars(module).pop(_LEFT, None)
        leave_mode_in(module)
        vars(module).pop(SCRIPT_HOOK, None)
        end_loans(module)
        if isinstance(module, StandIn):
            module._hand_back()
    set_attention(model, False)
