"""Notices when most of a model is going to stay in float."""

from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .copying import memory_key
from .finding import FoundLayer, Survey
from .kinds.experts import ExpertsHostKind
from .selection import ADAPTER, HEAD, OTHER_KIND, ROUTER, SMALL_TABLE, Selection
from .summary import format_share, other_weights

_LEFT_BY_RULE: dict[str | None, str] = {
    HEAD: "the output head, which naming it in include or overrides would convert",
    SMALL_TABLE: 'small tables, which convert would take with kinds="all"',
}
_NO_OPTION = ", which convert has no option for"


def _family_of(module: nn.Module, weight: Tensor) -> str:
    if isinstance(module, nn.Embedding):
        return 'embedding tables, which kinds="all" or optimize would convert'
    if isinstance(module, nn.EmbeddingBag):
        return "embedding bags" + _NO_OPTION + "; a cast to bfloat16 would halve them"
    if isinstance(module, (nn.RNNBase, nn.RNNCellBase)):
        return "recurrent layers" + _NO_OPTION + "; torch's quantize_dynamic takes LSTM and GRU"
    if isinstance(module, nn.modules.conv._ConvNd):
        return "convolutions" + _NO_OPTION
    if ExpertsHostKind().matches(module):
        return 'experts, which kinds="all" or optimize would convert'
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
            why = _LEFT_BY_RULE.get(reason, f"{found.kind.name} layers that cannot be replaced")
            # The float weight of a replaced layer may live on elsewhere, and then counts there too.
            key = (found in replaced, memory_key(weight))
            sizes[key] = None if is_meant else why, weight.nbytes
    for name, module, weight in other_weights(survey):
        is_meant = weight.is_quantized or selection.is_left_out(name.rpartition(".")[0])
        sizes[False, memory_key(weight)] = (
            None if is_meant else _family_of(module, weight),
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
