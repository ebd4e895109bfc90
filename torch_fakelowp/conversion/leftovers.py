"""Notices when most of a model is going to stay in float."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..schemes import Config
from .copying import memory_key
from .finding import FoundLayer, Survey
from .kinds import HostKind, LayerKind
from .kinds.conv import ConvKind
from .kinds.embedding import BagKind, EmbeddingKind
from .kinds.experts import ExpertsHostKind
from .kinds.recurrent import RecurrentKind
from .selection import ADAPTER, HEAD, OTHER_KIND, ROUTER, SMALL_TABLE, Selection, unserved
from .summary import format_share, other_weights

_LEFT_BY_RULE: dict[str | None, str] = {
    HEAD: "the output head, which naming it in include or overrides would convert",
    SMALL_TABLE: 'small tables, which convert would take with kinds="all"',
}
_BY_KIND: list[tuple[LayerKind | HostKind, str]] = [
    (EmbeddingKind(), "embedding tables"),
    (BagKind(), "embedding bags"),
    (ConvKind(), "convolutions"),
    (RecurrentKind(), "recurrent layers"),
    (ExpertsHostKind(), "experts"),
]
_NO_OPTION = ", which convert has no option for"


def _family_of(module: nn.Module, weight: Tensor, config: Config) -> str:
    for kind, words in _BY_KIND:
        if kind.matches(module):
            if kind.name not in config.kinds:
                return f"{words}, which optimize would convert, but not {type(config).__name__}"
            return f'{words}, which kinds="all" or optimize would convert'
    if isinstance(module, nn.modules.conv._ConvNd):
        return "transposed convolutions" + _NO_OPTION
    if weight.dim() == 3 and "expert" in type(module).__name__.lower():
        return (
            "experts of an unknown class"
            + _NO_OPTION
            + "; it takes nn.Linear, and transformers' own"
        )
    return f"parameters of {type(module).__name__}; convert would take them as nn.Linear layers"


def mostly_float_message(
    survey: Survey,
    selection: Selection,
    replaced: Collection[FoundLayer],
    reasons: Mapping[FoundLayer, str],
) -> str | None:
    """If over half of the weight bytes are left, not counting what the user's patterns leave."""
    sizes: dict[object, tuple[str | None, int]] = {}
    for found in survey.layers:
        if layer := found.packed:
            sizes[memory_key(layer.packed)] = None, layer.float_nbytes()
        elif not any(map(is_lazy, found.layer.parameters())):
            weight, reason = found.stored_weight(), reasons.get(found)
            is_meant = reason in (None, ADAPTER, OTHER_KIND, ROUTER) or any(
                map(selection.is_left_out, found.names)
            )
            why = _LEFT_BY_RULE.get(
                reason, f"{found.kind_name} layers that cannot be replaced or would not gain"
            )
            if reason == unserved(selection.config, found.kind_name):
                why = f"{found.kind_name} layers, since {reason}"
            # The float weight of a replaced layer may live on elsewhere, and then counts there too.
            key = (found in replaced, memory_key(weight))
            sizes[key] = None if is_meant else why, weight.nbytes
    for name, module, weight in other_weights(survey):
        is_meant = weight.is_quantized or selection.is_left_out(name.rpartition(".")[0])
        sizes[False, memory_key(weight)] = (
            None if is_meant else _family_of(module, weight, selection.config),
            weight.nbytes,
        )

    by_family: Counter[str | None] = Counter()
    for family, size in sizes.values():
        by_family[family] += size
    total = by_family.total()
    del by_family[None]
    if 2 * by_family.total() <= total:
        return None
    lines = [
        f"\n  {format_share(size / total)} in {family}" for family, size in by_family.most_common(3)
    ]
    left = format_share(by_family.total() / total)
    return f"left {left} of the model's weight bytes in float; summary() lists them" + "".join(
        lines
    )
