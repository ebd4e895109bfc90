"""The scheme that each layer gets when the user names none. It follows from the architecture
and from pruning, and never from the CPU."""

from typing import Any

import torch
from torch import nn

from ..layers.float_layers import is_dynamically_quantized
from ..schemes import FloatConfig, Int8Config, SparseConfig
from ..schemes.sparse_blocks import as_blocks
from .conv_choices import choose_for_convolution
from .copying import memory_key
from .finding import FoundLayer, Survey
from .kinds.conv import CONV
from .kinds.embedding import is_quantized_table, members_beyond_embedding
from .raw_features import is_lone, reading_raw_features
from .selection import ROUTER, SMALL_TABLE, Choice, Selection, vocabulary_ends

# Rotation pads the inputs to a multiple of this, and a few outputs take no time to speak of.
_LEAST_SIDE = 32
_LEAST_BAG_WIDTH = 4
_LEAST_TABLE_ROWS = 4096
# A sparse layer is then about level with a rotated one on a few rows, and faster on more.
_LEAST_PERCENT_PRUNED = 75
_LEAST_SPARSE_INPUTS = 256
_SMALL_LAYER = f"a side is under {_LEAST_SIDE}, so int8 would gain nothing"
_RAW_FEATURES = "it may read raw features, of which int8 would round the small ones away"
_ROUTER = "a router, where a small error would choose other experts"
_OWN_LOOKUP = "a table with code of its own, and no vocabulary"


def _may_be_pruned(weight: torch.Tensor) -> bool:
    """A weight of only zeros has not been: it is waiting to be trained or loaded."""
    return not weight.is_meta and 0 < int(weight.count_nonzero()) < weight.numel() / 2


def _percent_of_zero_blocks(weight: torch.Tensor) -> int:
    is_kept = as_blocks(weight != 0, (1, 4)).any(3)
    return round(100 * (1 - int(is_kept.count_nonzero()) / is_kept.numel()))


class Chooser:
    """With ``fuses``, the choices are for `optimize`. Without ``sparse``, pruning is ignored."""

    def __init__(self, survey: Survey, selection: Selection, fuses: bool, sparse: bool) -> None:
        self._sparse = sparse
        tables = (module for module in survey.modules if isinstance(module, nn.Embedding))
        self._tables = {memory_key(w) for table in tables for w in table.parameters(recurse=False)}
        self._selection, self._fuses, self._is_lone = selection, fuses, is_lone(survey)
        self._vocabularies = set(vocabulary_ends(survey, "get_input_embeddings"))
        self._raw = set() if self._is_lone else reading_raw_features(survey)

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

    def _sparse_choice(self, found: FoundLayer) -> Choice | None:
        is_wide = found.kind_name == "linear" and found.sides()[1] >= _LEAST_SPARSE_INPUTS
        if not self._sparse or not is_wide:
            return None
        if memory_key(found.stored_weight()) in self._tables:
            return None  # the rows of a sparse weight cannot be looked up
        weight = found.read().weight.floats().detach()
        if (
            not _may_be_pruned(weight)
            or (percent := _percent_of_zero_blocks(weight)) < _LEAST_PERCENT_PRUNED
        ):
            return None
        return Choice(
            SparseConfig(balance=True), f"{percent}% of its blocks are zeros, so sparse is faster"
        )

    def choose(self, found: FoundLayer) -> Choice:
        choice = self._selection.choose(found)
        if choice.reason == ROUTER:
            return Choice(FloatConfig(), _ROUTER)
        if choice.config is None or self._selection.override_rank(found) >= 0:
            return choice
        if not found.obstacle() and found.stored_weight().dtype == torch.float64:
            raise ValueError(
                f"layer {found.name or 'the model'!r} is float64, and our operators compute in "
                "float32. If that is precise enough, call float() on the model first"
            )
        if not self._fuses and is_dynamically_quantized(found.layer) and not found.obstacle():
            return Choice(Int8Config.default_for(found.read().weight))
        if self._is_lone and not self._fuses:
            return choice
        if found.kind.name == CONV:
            choice = choose_for_convolution(found)
            is_raw = found in self._raw and choice.config == Int8Config()
            return Choice(FloatConfig(), _RAW_FEATURES) if is_raw else choice
        if found.obstacle():
            return choice
        if found.kind.name == "embedding":
            reason = self._why_table_is_left(found.layer)
            return Choice(None, reason) if reason else choice
        if min(found.sides()) < _LEAST_SIDE:
            return Choice(FloatConfig(), _SMALL_LAYER)
        if self._selection.is_head(found):
            return Choice(Int8Config(center=True))
        if found in self._raw:
            return Choice(FloatConfig(), _RAW_FEATURES)
        return self._sparse_choice(found) or choice
