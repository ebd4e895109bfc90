"""Replaces a model's linear layers by ours."""

import copy

from torch import nn

from .configs import Config, Int8Config
from .modules import layer_type_for
from .packed_linear import PackedLinear
from .selection import Patterns, Selection
from .sources import is_linear_like


def convert(
    model: nn.Module,
    config: Config = Int8Config(),  # noqa: B008
    *,
    include: Patterns = None,
    exclude: Patterns = None,
) -> nn.Module:
    """A copy of ``model`` whose linear layers run on our operators."""
    layer_type = layer_type_for(config)
    selection = Selection(model, config, include, exclude)
    replacements = {
        id(layer): layer_type.from_float(layer, config)
        for layer in selection.names
        if is_linear_like(layer)
        and not isinstance(layer, PackedLinear)
        and selection.choose(layer).config
    }
    if not replacements:
        raise ValueError("convert found no layer to convert")
    return copy.deepcopy(model, replacements)
