"""Finds the stand-ins that the files of release 0.2 name. Those models keep their arithmetic."""

from torch import nn

from ..conversion.roles import FINDERS
from ..fusion.finders import unless_too_old
from ..fusion.inspection import foreign_code
from ..layers.stand_ins import StandIn
from .torch_stand_ins import EXACT, find_for_torch
from .transformers_stand_ins import find_for_transformers


def _find_exact(module: nn.Module) -> type[StandIn] | str | None:
    found = find_for_torch(module) or unless_too_old(find_for_transformers(module))
    return f"it {reason}" if found and (reason := foreign_code(module)) else found


FINDERS[EXACT] = _find_exact
