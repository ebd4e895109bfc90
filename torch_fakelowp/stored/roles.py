"""Finds the stand-ins that the files of release 0.2 name. Those models keep their arithmetic."""

import sys

from torch import nn

from ..conversion.roles import FINDERS
from ..layers.stand_ins import StandIn
from ..version import OLDEST_TRANSFORMERS_TO_SHARE, is_at_least
from .inspection import foreign_code
from .torch_stand_ins import EXACT, find_for_torch
from .transformers_stand_ins import find_for_transformers


def _find_exact(module: nn.Module) -> type[StandIn] | str | None:
    found = find_for_transformers(module)
    # transformers 4 has classes of the same names, with other code.
    if found and not is_at_least(
        sys.modules["transformers"].__version__, OLDEST_TRANSFORMERS_TO_SHARE
    ):
        return "it needs transformers 5"
    found = found or find_for_torch(module)
    return f"it {reason}" if found and (reason := foreign_code(module)) else found


FINDERS[EXACT] = _find_exact
