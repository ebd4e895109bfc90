"""Finds a module's exact or fused stand-in. Importing this teaches conversion those two roles."""

import sys

from torch import nn

from ..conversion.families import TORCH_ENCODER, family_of, inherited_family
from ..conversion.roles import FINDERS
from ..layers.stand_ins import StandIn
from ..version import OLDEST_TRANSFORMERS_TO_SHARE, is_at_least
from .block import FUSED
from .encoder_layer import FusedEncoderLayer
from .exact import EXACT, find_for_torch
from .exact_transformers import find_for_transformers
from .image_block import find_image_block
from .inspection import foreign_code
from .transformers_block import FusedTransformersBlock


def _unless_too_old(found: type[StandIn] | str | None) -> type[StandIn] | str | None:
    """transformers 4 has classes of the same names, with other code."""
    if found and not is_at_least(
        sys.modules["transformers"].__version__, OLDEST_TRANSFORMERS_TO_SHARE
    ):
        return "it needs transformers 5"
    return found


def _find_exact(module: nn.Module) -> type[StandIn] | str | None:
    found = find_for_torch(module) or _unless_too_old(find_for_transformers(module))
    return f"it {reason}" if found and (reason := foreign_code(module)) else found


def _find_fused(module: nn.Module) -> type[StandIn] | str | None:
    if family := family_of(type(module)):
        return (
            FusedEncoderLayer
            if family is TORCH_ENCODER
            else _unless_too_old(FusedTransformersBlock)
        )
    is_subclass = inherited_family(module) is not None
    return (
        f"it is a {type(module).__name__}, whose code is unknown"
        if is_subclass
        else find_image_block(module)
    )


# Blocks come last, since they need the stand-ins inside them.
FINDERS.update({EXACT: _find_exact, FUSED: _find_fused})
