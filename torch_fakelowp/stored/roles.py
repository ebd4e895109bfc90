"""Finds the stand-ins that the files of release 0.2 name. Those models keep their arithmetic."""

from torch import nn

from ..conversion.roles import FINDERS, find_attention
from ..fusion.finders import unless_too_old
from ..fusion.inspection import foreign_code
from ..layers.emulated_attention import ATTENTION, EmulatedAttention
from ..layers.stand_ins import StandIn
from .attention import ExactAttention
from .torch_stand_ins import EXACT, find_for_torch
from .transformers_stand_ins import find_for_transformers


def _find_exact(module: nn.Module) -> type[StandIn] | str | None:
    found = find_for_torch(module) or unless_too_old(find_for_transformers(module))
    return f"it {reason}" if found and (reason := foreign_code(module)) else found


def _find_attention(module: nn.Module) -> type[StandIn] | str | None:
    found = find_attention(module)
    return ExactAttention if found is EmulatedAttention else found


FINDERS.update({EXACT: _find_exact, ATTENTION: _find_attention})
