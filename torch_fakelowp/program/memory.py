"""Plans which results share a buffer. csrc/ops/program/memory.h has the other half."""

import math
from collections import defaultdict

from .graph import Graph, Memory, Node, Value
from .numbers import example_of
from .shapes import ATTENTIONS

NO_SLOT = -1
# These can write their result over their first operand.
_IN_PLACE = ATTENTIONS


def _log_of_bytes(x: Value) -> float:
    """In the traced call."""
    return math.log1p(math.prod(map(example_of, x.sizes)) * getattr(x.dtype, "itemsize", 0))


def plan_slots(graph: Graph) -> dict[Value, int]:
    """Each result of our operators takes the free slot that is nearest to it in size."""
    last_use = {x.memory: node for node in graph.nodes for x in node.operands + node.results}
    escaping = graph.escaping()
    slots: dict[Value, int] = {}
    sizes: list[float] = []
    free: list[int] = []
    ending: dict[Node, dict[Memory, int]] = defaultdict(dict)
    for node in graph.nodes:
        is_planned = node.name.startswith("fakelowp::") and node.name != "fakelowp::_append"
        for x in node.results if is_planned else ():
            if x.dtype is None or x.memory in escaping or x.memory in ending[last_use[x.memory]]:
                continue
            size = _log_of_bytes(x)
            if node.name in _IN_PLACE and node.first.memory in ending[node]:
                slot = ending[node].pop(node.first.memory)
            elif free:
                slot = min(reversed(free), key=lambda each: abs(sizes[each] - size))
                free.remove(slot)
            else:
                slot = len(sizes)
                sizes.append(size)
            sizes[slot] = max(sizes[slot], size)
            slots[x] = ending[last_use[x.memory]][x.memory] = slot
        free += ending[node].values()
    return slots
