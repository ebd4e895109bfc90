"""Finds the layers that may read the user's raw features.

Raw features can differ in size by thousands of times, and the small ones count as much as the
large. One scale for a whole row would round them away. There is no sample input to follow, so a
layer counts as safe only if a module before it explains the width of its input.
"""

import re
from dataclasses import dataclass, field

from torch import nn
from torch.ao.nn import quantized

from ..layers.float_layers import is_linear_like
from .finding import FoundLayer, Survey

# A network's own widths are nearly always multiples of this, and a count of features seldom is.
_ROUND_WIDTH = 32
# Inside attention and recurrent modules, only these layers read the module's input.
_FIRST_IN_HOST = re.compile(r"[qkv]_proj|ih|l0(_reverse)?\.ih")


def is_lone(survey: Survey) -> bool:
    """Whether the model is one layer, or one recurrent or attention module."""
    model = survey.model
    while type(model) is nn.Sequential and len(model) == 1:
        model = model[0]
    return any(model in (f.layer, f.hidden_in and f.hidden_in.module) for f in survey.layers)


def _norm_width(module: nn.Module, is_first: bool) -> int | None:
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.num_features
    if "norm" not in type(module).__name__.lower():
        return None
    shapes = (parameter.shape for parameter in module.parameters(recurse=False))
    shape = getattr(module, "normalized_shape", None) or next(shapes, None) or [None]
    width = shape if isinstance(shape, int) else shape[-1]
    # Such a norm divides all of a row by one number, which leaves raw features as uneven as ever.
    return None if width and is_first and width % _ROUND_WIDTH else width


@dataclass
class _Widths:
    """Those of the outputs of the modules so far."""

    normalized: set[int] = field(default_factory=set)  # of embeddings, norms and convolutions
    linear: set[int] = field(default_factory=set)  # of linear and recurrent layers
    joined_tables: int = 0

    def add_normalized(self, module: nn.Module) -> bool:
        """Returns whether the module is an embedding, a norm or a convolution."""
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag, quantized.Embedding)):
            self.joined_tables += module.embedding_dim
            self.normalized |= {module.embedding_dim, self.joined_tables}
        elif isinstance(module, nn.modules.conv._ConvNd):
            self.normalized.add(module.out_channels)
        elif width := _norm_width(module, is_first=not (self.normalized or self.linear)):
            self.normalized.add(width)
        else:
            return False
        return True

    def may_give(self, width: int) -> bool:
        """A wide input may be flattened or joined outputs, and a gated output is split."""
        is_joined = width % _ROUND_WIDTH == 0 and any(
            each >= _ROUND_WIDTH and width % each == 0 for each in self.normalized
        )
        is_split = bool(self.normalized) and not self.linear.isdisjoint((2 * width, 3 * width))
        return width in self.linear or is_joined or is_split


def _fed_in_sequence(survey: Survey, sources: set[nn.Module]) -> set[nn.Module]:
    """A Sequential shows its data flow: whatever follows one of ``sources`` there is fed by it."""
    fed: set[nn.Module] = set()
    for sequence in (module for module in survey.modules if type(module) is nn.Sequential):
        has_source = False
        for child in sequence:
            fed.update(child.modules() if has_source else ())
            has_source = has_source or not sources.isdisjoint(child.modules())
    return fed


def _is_inside_its_host(found: FoundLayer) -> bool:
    host = found.hidden_in
    path = host and found.name.removeprefix(host.names[0]).removeprefix(".")
    return bool(path) and not _FIRST_IN_HOST.fullmatch(str(path))


def _owner_of(found: FoundLayer) -> nn.Module:
    return found.hidden_in.module if found.hidden_in else found.layer


def reading_raw_features(survey: Survey) -> set[FoundLayer]:
    layers = {found.layer: found for found in survey.layers}
    hosts = {host.module for host in survey.hosts}
    widths, sources = _Widths(), set[nn.Module]()
    doubtful: dict[FoundLayer, int] = {}  # with the widths of their inputs
    unexplained: set[FoundLayer] = set()
    # A speech model's processor has normalized its channels. Another series may be any sensors'.
    reads_speech = any(
        getattr(m, "main_input_name", "") == "input_features" for m in survey.modules
    )
    for module in survey.modules:
        found = layers.get(module)
        if found and isinstance(module, nn.Conv1d) and not (sources or reads_speech):
            doubtful[found] = module.in_channels
            unexplained.add(found)
        if found and is_linear_like(module):
            is_float = not (found.config or found.obstacle())
            outputs, inputs = found.sides() if is_float else (getattr(module, "out_features", 0), 0)
            if inputs and not _is_inside_its_host(found) and inputs not in widths.normalized:
                doubtful[found] = inputs
                unexplained |= set() if widths.may_give(inputs) else {found}
            # A recurrent module gives its state, once for each direction.
            is_state = found.hidden_in and found.name.rpartition(".")[2] == "hh"
            widths.linear |= {inputs, 2 * inputs} if is_state else {outputs}
            sources.add(_owner_of(found))
        elif isinstance(module, (nn.RNNBase, nn.RNNCellBase)) and module not in hosts:
            widths.linear |= {module.hidden_size, 2 * module.hidden_size}
            sources.add(module)
        elif widths.add_normalized(module):
            sources.add(module)
    fed = _fed_in_sequence(survey, sources)
    doubtful = {found: width for found, width in doubtful.items() if _owner_of(found) not in fed}
    # Another layer with a raw input's width may be a second branch that reads the same input.
    raw = {width for found, width in doubtful.items() if found in unexplained}
    return {found for found, width in doubtful.items() if width in raw}
