"""What the rewrites look for patterns with."""

from typing import Any

import torch

from ..graph import Graph, Node, Value
from ..numbers import Number, example_of

ops = torch.ops.fakelowp
Found = dict[str, Any]


def is_float32(*values: Any) -> bool:
    """Half-precision code rounds after every step, which a fused operator would not."""
    return all(isinstance(x, Value) and x.dtype == torch.float32 for x in values)


def made_by(x: Any, *names: str) -> Node | None:
    node = x.node if isinstance(x, Value) else None
    return node if node is not None and node.name in names and node.is_pure() else None


def only_made_for_one(graph: Graph, x: Any, *names: str) -> Node | None:
    """As `made_by`, unless x has a second user, for which it would have to be computed anyway."""
    node = made_by(x, *names)
    return node if node is not None and len(graph.users[x]) == 1 else None


def _agree(graph: Graph, a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    if [*map(example_of, a)] != [*map(example_of, b)]:
        return False
    # A size of 1 beside a symbolic one is there to be broadcast.
    pairs = list(zip(a, b, strict=True))
    return all((m == 1) == (n == 1) for m, n in pairs) and all(
        graph.guards.is_equal(*p) for p in pairs
    )


def have_same_sizes(graph: Graph, a: Value, b: Value) -> bool:
    return _agree(graph, a.sizes, b.sizes)


def is_row_of(graph: Graph, x: Any, rows: Value) -> bool:
    """Whether it has one float32 value for each column."""
    return is_float32(x) and _agree(graph, x.sizes, rows.sizes[-1:])


def match(pattern: Any, x: Any, found: Found | None = None) -> Found | None:
    """The values for the names in the pattern, if x is computed in that way.

    A tuple is an operator's name and patterns for its first arguments, and a list is a list of
    patterns. A string is a name for anything. Anything else has to be equal.
    """
    found = found or {}
    if isinstance(pattern, str):
        return found | {pattern: x} if found.get(pattern, x) is x else None
    if isinstance(pattern, list):
        if not isinstance(x, list) or len(x) != len(pattern):
            return None
        for part, item in zip(pattern, x, strict=True):
            if (found := match(part, item, found)) is None:
                return None
        return found
    if not isinstance(pattern, tuple):
        return found if not isinstance(x, (Value, Number)) and x == pattern else None
    name, *parts = pattern
    node = made_by(x, name)
    if node is None or node.args.get("alpha", 1) != 1 or node.args.get("rounding_mode"):
        return None
    given = list(node.args.values())[: len(parts)]
    in_order = match(parts, given, found)
    return (
        match(parts, given[::-1], found)
        if in_order is None and name in ("add", "mul")
        else in_order
    )


def both_orders(node: Node, name: str) -> list[tuple[Any, Any]]:
    """The operands of a float32 sum or product."""
    if match((name, "a", "b"), node.results[0]) is None:
        return []
    a, b = node.args["self"], node.args["other"]
    return [(a, b), (b, a)] if is_float32(a, b, node.results[0]) else []
