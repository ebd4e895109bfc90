"""Decides which modules get a stand-in, lists those that have one, and puts them in place.

A role is what a stand-in does: it attends with our operator, say. A module that was considered for
a role and left has the reason instead.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

from torch import nn

from ..layers.attention import MultiheadAttention
from ..layers.exact_attention import (
    ATTENTION,
    ExactAttention,
    ExactMultiheadAttention,
    looks_up_its_attention,
)
from ..layers.stand_ins import StandIn
from .finding import Survey
from .kinds.attention import AttentionKind
from .planning import Roles
from .swapping import put

# Gives a module's stand-in, or the reason why it cannot have one, or None if it is of another sort.
Finder = Callable[[nn.Module], type[StandIn] | str | None]

_LEFT = "_fakelowp_left"


def _find_attention(module: nn.Module) -> type[StandIn] | str | None:
    if not isinstance(module, nn.MultiheadAttention):
        return ExactAttention if looks_up_its_attention(module) else None
    obstacle = None if type(module) is MultiheadAttention else AttentionKind().obstacle(module)
    return obstacle.replace("its attention module", "it") if obstacle else ExactMultiheadAttention


# In the order in which they are given. fusion/choices.py adds "exact" and "fused".
FINDERS: dict[str, Finder] = {ATTENTION: _find_attention}


def choose_roles(
    survey: Survey, wanted: Iterable[str], why_left: Callable[[nn.Module, list[str]], str | None]
) -> Roles:
    """``why_left`` is asked about each module that could have one of these roles."""
    roles: Roles = {}
    for role in wanted:
        for module, names in survey.modules.items():
            if not isinstance(module, StandIn) and (found := FINDERS[role](module)):
                reason = why_left(module, names) or (found if isinstance(found, str) else None)
                roles.setdefault(role, {})[names[0]] = reason
    return roles


def roles_of(survey: Survey) -> Roles:
    roles: Roles = {}
    for module, names in survey.modules.items():
        role, reason = vars(module).get(_LEFT, (None, None))
        if role := module._role if isinstance(module, StandIn) else role:
            roles.setdefault(role, {})[names[0]] = reason
    return roles


def checked_roles(stored: Mapping[str, object]) -> Roles:
    """For those that come from a file."""
    roles: Roles = {}
    for role, modules in stored.items():
        if role not in FINDERS:
            raise ValueError(f"the role {role!r} is unknown; it may be from a newer torch_fakelowp")
        if not isinstance(modules, dict) or {*map(type, modules.values())} - {str, type(None)}:
            raise ValueError(f"the modules of the role {role!r} are malformed")
        roles[role] = modules
    return roles


def _is_stateless(module: nn.Module) -> bool:
    return next(chain(module.parameters(), module.buffers()), None) is None


def give_roles(model: nn.Module, roles: Roles) -> None:
    """Once the model has its layers and their weights, since a stand-in may try itself out."""
    modules = dict(model.named_modules(remove_duplicate=False))
    places: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        places.setdefault(module, []).append(name)
    unfit = []
    for role, find in FINDERS.items():
        for name, reason in roles.get(role, {}).items():
            if name not in modules:
                unfit += [] if reason else [name]
                continue
            if isinstance(module := modules[name], StandIn):
                continue
            found = reason or find(module)
            if name and _is_stateless(module):
                # transformers gives one GELU object to many models, which must not change.
                put(model, places[module], module := copy.copy(module))
            if isinstance(found, type):
                vars(module).pop(_LEFT, None)
                found._take_over(module)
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
    for module in model.modules():
        vars(module).pop(_LEFT, None)
        if isinstance(module, StandIn):
            module._hand_back()
