"""Computes only the rows that a head reads, from the last attention on.

A classifier reads one token of each text, and `generate` the last one of a prompt. Linear layers
and norms work row by row, so those rows can be picked before them, and not after.
"""

from ..graph import Graph, Node, Value
from .linear import FUSED
from .matching import only_made_for_one

_BY_ROW = (FUSED, "fakelowp::norm")


def _source_of_rows(graph: Graph, pick: Node) -> Node | None:
    """The node that can change places with this one."""
    if pick.name not in ("select", "slice") or not pick.is_pure():
        return None
    rank = len(pick.first.sizes)
    # Any other user could notice that the rows now lie closer together.
    users = graph.users[pick.results[0]]
    if pick.args["dim"] in (-1, rank - 1) or not all(u and u.name in _BY_ROW for u in users):
        return None
    source = only_made_for_one(graph, pick.first, *_BY_ROW)
    return source if source and len(source.results) == 1 else None


def _swap(graph: Graph, source: Node, pick: Node) -> list[Node]:
    """Turns ``pick`` into its source's operator, and returns the new picks that it reads."""
    (y,) = pick.results
    operands = {name: x for name in ("x", "residual") if (x := source.args.get(name))}
    picks = {x: Node(pick.op, pick.args | {"self": x}) for x in operands.values()}
    for x, node in picks.items():
        rows = Value(node, x.dtype, (*y.sizes[:-1], x.sizes[-1]), (), False, x.memory)
        node.results.append(rows)
        graph.users[rows] = [pick]
        graph.users[x] = [node, *(user for user in graph.users[x] if user is not source)]
    pick.become(source.op, **source.args | {n: picks[x].results[0] for n, x in operands.items()})
    return list(picks.values())


def pick_rows_first(graph: Graph) -> None:
    waiting, done = graph.nodes, []
    while waiting:
        done.append(node := waiting.pop())
        if source := _source_of_rows(graph, node):
            waiting += _swap(graph, source, node)
    graph.nodes = done[::-1]
    graph.prune()
