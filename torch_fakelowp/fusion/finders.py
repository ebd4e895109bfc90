"""Finds a block's fused stand-in. Importing this teaches conversion that role."""

import sys

from torch import nn

from ..conversion.families import TORCH_ENCODER, family_of, inherited_family
from ..conversion.roles import FINDERS
from ..layers.stand_ins import StandIn
from ..version import OLDEST_TRANSFORMERS_TO_SHARE, is_at_least
from .block import FUSED
from .encoder_layer import FusedEncoderLayer
from .image_block import find_image_block
from .transformers_block import FusedTransformersBlock


def unless_too_old(found: type[StandIn] | str | None) -> type[StandIn] | str | None:
    """transformers 4 has classes of the same names, with other code."""
    if found and not is_at_least(
        sys.modules["transformers"].__version__, OLDEST_TRANSFORMERS_TO_SHARE
    ):
        return "it needs transformers 5"
    return found


def _find_fused(module: nn.Module) -> type[StandIn] | str | None:
    if family := family_of(type(module)):
        return (
            FusedEncoderLayer if family is TORCH_ENCODER else unless_too_old(FusedTransformersBlock)
        )
    is_subclass = inherited_family(module) is not None
    return (
        f"it is a {type(module).__name__}, whose code is unknown"
        if is_subclass
        else find_image_block(module)
    )


FINDERS[FUSED] = _find_fused
