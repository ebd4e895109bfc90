"""What `optimize` does with each module. It follows from the architecture alone."""

import math
from typing import Any

from torch import nn

from ..conversion.decision import Decision
from ..conversion.finding import FoundLayer, Survey, join
from ..conversion.kinds import EVERY_KIND
from ..conversion.kinds.conv import CONV
from ..conversion.kinds.embedding import is_quantized_table, members_beyond_embedding
from ..conversion.planning import Roles, Swap
from ..conversion.roles import FINDERS, choose_roles
from ..conversion.selection import ROUTER, SMALL_TABLE, Choice, Patterns, Selection, vocabulary_ends
from ..schemes import FloatConfig, Int4Config, Int8Config
from .block import FUSED
from .conv_choices import choose_for_convolution
from .dataflow import is_leaf
from .finders import inherited_family
from .sensitive import sensitive_layers

# Rotation pads the inputs to a multiple of this, and a few outputs take no time to speak of.
_LEAST_SIDE = 32
_LEAST_BAG_WIDTH = 4
_LEAST_TABLE_ROWS = 4096
_SMALL_LAYER = f"a side is under {_LEAST_SIDE}, so int8 would gain nothing"
_ROUTER = "a router, where a small error would choose other experts"
_VOCABULARY = "a table or an output head, which would lose too much from 4 bits"
_OWN_LOOKUP = "a table with code of its own, and no vocabulary"


class _Chooser:
    def __init__(self, survey: Survey, selection: Selection) -> None:
        self._selection = selection
        self._vocabularies = set(vocabulary_ends(survey, "get_input_embeddings"))
        self.groups: list[tuple[str, ...]] = []
        self._in_blocks: set[str] = set()
        for module, names in survey.modules.items():
            if family := inherited_family(module):
                self.groups += [
                    tuple(join(names[0], n) for n in group) for group in family.groups()
                ]
                self._in_blocks.update(join(names[0], name) for name in family.layers())

    def _why_table_is_left(self, table: Any) -> str | None:
        if is_quantized_table(table):
            return None  # it could not be saved otherwise
        if table in self._vocabularies:
            return SMALL_TABLE if table.embedding_dim < _LEAST_SIDE else None
        # A bag's table is not rotated, so it gains from any width.
        is_narrow = table.embedding_dim < (
            _LEAST_BAG_WIDTH if isinstance(table, nn.EmbeddingBag) else _LEAST_SIDE
        )
        if is_narrow or table.num_embeddings < _LEAST_TABLE_ROWS:
            return SMALL_TABLE
        # Such a table of positions often slices its weight, which would unpack all of it.
        return _OWN_LOOKUP if members_beyond_embedding(table) else None

    def choose(self, found: FoundLayer) -> Choice:
        choice = self._selection.choose(found)
        if choice.reason == ROUTER:
            return Choice(FloatConfig(), _ROUTER)
        if choice.config is not None and found.kind.name == CONV:
            return choose_for_convolution(found)
        if choice.config is None or found.obstacle() or found.name in self._in_blocks:
            return choice
        if found.kind.name == "embedding":
            reason = self._why_table_is_left(found.layer)
            return Choice(None, reason) if reason else choice
        is_small = min(found.sides()) < _LEAST_SIDE
        return Choice(FloatConfig(), _SMALL_LAYER) if is_small else choice


def _narrow_to_four_bits(decision: Decision) -> None:
    swaps = {
        found: swap
        for found, swap in decision.swaps.items()
        if swap.config.rotates and found.kind.name != CONV
    }
    tables = {
        swap.weight_key
        for found, swap in swaps.items()
        if (found.kind.name == "embedding" and not found.kind.by_row)
        or decision.selection.is_head(found)
    }
    sizes = {
        f.name: math.prod(f.sides())
        for f, swap in swaps.items()
        if swap.weight_key not in tables and not f.kind.by_row
    }
    sensitive = sensitive_layers(sizes)
    for found, swap in swaps.items():
        if reason := _VOCABULARY if swap.weight_key in tables else sensitive.get(found.name):
            decision.reasons[found] = reason
        else:
            decision.swaps[found] = Swap.of(found, Int4Config())


def _keep_excluded_code_running(survey: Survey, selection: Selection, roles: Roles) -> None:
    """A block of convolutions would follow an inner module's code, and never call it again."""
    fused = roles.get(FUSED, {})
    for module, names in survey.modules.items():
        for name in () if is_leaf(module) else filter(selection.is_left_out, names):
            outer = name
            while outer:
                outer = outer.rpartition(".")[0]
                if fused.get(outer, "") is None and not inherited_family(
                    survey.model.get_submodule(outer)
                ):
                    fused[outer] = f"it holds {name}, which is excluded"


def decide(model: nn.Module, exclude: Patterns = None, bits: int = 8) -> Decision:
    survey = Survey(model, EVERY_KIND)
    if any(found.trainable for found in survey.layers):
        raise ValueError(
            "the model has trainable layers; freeze them with convert(model), or optimize "
            "to_float(model)"
        )
    selection = Selection(survey, Int8Config(rotate=True), exclude=exclude, kinds=EVERY_KIND)
    roles = choose_roles(survey, FINDERS, lambda *module: selection.choose_for(*module).reason)
    _keep_excluded_code_running(survey, selection, roles)
    decision, chooser = Decision(survey, selection, roles=roles), _Chooser(survey, selection)
    decision.settle_layers(chooser.choose)
    if bits == 4:
        _narrow_to_four_bits(decision)
    swaps = {found.name: swap for found, swap in decision.swaps.items()}
    for group in chooser.groups:
        if len(group) > 1 and swaps.keys() >= set(group):
            for name in group:
                swaps[name].group = group
    return decision
