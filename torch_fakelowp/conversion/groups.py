"""Finds the layers that read one input, so that they can share a rotation and be quantized once.

There is no sample input to follow, so it goes by their usual names. A wrong guess costs little:
a program finds the true groups in its graph, and rotates again for a layer with other factors.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from .finding import FoundLayer

_ATTENTION = re.compile(r"(to_|w|linear_)?(q|k|v|query|key|value)(_?proj|_lin)?")
_GATED = re.compile(r"(gate|up)(_proj)?|wi_[01]|w[13]")


def groups_among(layers: Iterable[FoundLayer]) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for found in layers:
        parent, _, name = found.name.rpartition(".")
        kind = next((names for names in (_ATTENTION, _GATED) if names.fullmatch(name)), None)
        if kind and found.kind.name == "linear":
            groups[parent, kind, found.sides()[1]].append(found.name)
    return [tuple(group) for group in groups.values() if len(group) > 1]
