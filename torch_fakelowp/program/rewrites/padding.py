"""Skips the rows of padding that nothing reads.

A value is *read in part* if each of its users either works position by position and is itself read
in part, or is known to pass over some positions: attention over the keys that its mask hides, a
pooling over those of weight 0, and a classifier over all but its token. From those users' masks the
program finds, for each sequence, the length past which nothing is read. The fused operators then
compute only that much, and give zeros for the rest wherever another operator will pass over it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from ..graph import Graph, Node, Value
from ..shapes import ATTENTIONS, WRITTEN, permutation_of
from .linear import FUSED

aten = torch.ops.aten
_HIDDEN = -1e38  # as in csrc/drivers/attention_mask.h
# Beside a key with a larger addend than this, a hidden one has a weight of exactly 0.
_SURELY_VISIBLE = -1e30
_KEEP_AXES = (
    "contiguous clone to type_as slice chunk split split_with_sizes cat fakelowp::rope".split()
)
_KEEP_FIRST_AXES = "view reshape flatten unflatten unsqueeze squeeze select unbind".split()
# Each gives finite values for rows of zeros, which a weight of 0 then hides.
_BY_ROW = "add sub mul neg relu gelu silu tanh sigmoid fakelowp::apply_function".split()


@dataclass
class _Reads:
    """What decides the lengths. Each tensor has the batch first."""

    masks: dict[Value, bool] = field(default_factory=dict)  # with whether a softmax adds it
    weights: dict[Value, None] = field(default_factory=dict)
    indices: dict[Value, None] = field(default_factory=dict)
    least: int = 0


def _mask_of(node: Node) -> Value | None:
    """Of self-attention."""
    if node.name not in ATTENTIONS or node.args["query"].sizes[2] != node.args["key"].sizes[2]:
        return None
    given = node.args["addends"][-1:] if node.name == WRITTEN else [node.args["mask"]]
    mask = given[0] if given else None
    fits = (
        mask
        and len(mask.sizes) == 4
        and (mask.sizes[0], mask.sizes[3]) == (node.first.sizes[0], node.first.sizes[2])
    )
    return mask if fits else None


class _Analysis:
    """``axes`` has the values that are read in part, each with the axis of its positions."""

    def __init__(self, graph: Graph, batch: Any, length: Any) -> None:
        self.graph, self.batch, self.length = graph, batch, length
        self.axes: dict[Value, int] = {}
        self.reads = _Reads()
        for node in reversed(graph.nodes):
            for x in node.results if node.is_pure() else ():
                axis = next((a for a in (1, 2) if self._has_positions(x, a)), None)
                if axis and all(
                    user and user.is_pure() and self._passes_over(user, x, axis)
                    for user in graph.users[x]
                ):
                    self.axes[x] = axis

    def _has_positions(self, x: Any, axis: int) -> bool:
        return (
            isinstance(x, Value)
            and len(x.sizes) > axis + 1
            and (x.sizes[0], x.sizes[axis]) == (self.batch, self.length)
        )

    def is_partly_read(self, node: Node) -> bool:
        return all(x in self.axes for x in node.results)

    def _passes_over(self, user: Node, x: Value, axis: int) -> bool:
        if user.name in ATTENTIONS:
            heads = [user.args[name] for name in ("query", "key", "value")]
            return x in heads and axis == 2 and self.is_partly_read(user) and bool(_mask_of(user))
        return (axis == 1 and self._pools(user, x)) or (
            self.is_partly_read(user) and self._keeps_positions(user, x, axis)
        )

    def _keeps_positions(self, user: Node, x: Value, axis: int) -> bool:
        y = user.results[0]
        if order := permutation_of(user):
            return order[0] == 0 and order[self.axes[y]] == axis
        if self.axes[y] != axis:
            return False
        if user.name in _KEEP_FIRST_AXES:
            return axis == 1
        is_by_row = user.name in (FUSED, "fakelowp::norm") and user.args["eps"] > 0
        is_by_row = is_by_row or user.name in _BY_ROW or user.name in _KEEP_AXES
        return is_by_row and len(x.sizes) == len(y.sizes)

    def _pools(self, user: Node, x: Value) -> bool:
        args = user.args
        if user.name == "select" and args["dim"] == 1 and type(args["index"]) is int:
            self.reads.least = max(self.reads.least, args["index"] + 1)
            return args["index"] >= 0
        if (
            user.name == "gather"
            and args["dim"] == 1
            and args["index"].sizes[0] == self.batch
            and len(x.sizes) == 3
            and x is not args["index"]
        ):
            self.reads.indices[args["index"]] = None
            return True
        weight: Any = user.name == "mul" and (args["other"] if user.first is x else user.first)
        if not self._has_positions(weight, 1) or len(x.sizes) != 3 or not _has_one_column(weight):
            return False
        sums = self.graph.users[user.results[0]]
        if not all(
            total and total.name == "sum" and total.args.get("dim") == [1] for total in sums
        ):
            return False
        self.reads.weights[weight] = None
        return True


def _has_one_column(weight: Value) -> bool:
    """The usual mean pooling expands its mask, and then converts it."""
    while weight.node and weight.node.name in ("to", "type_as", "expand", "expand_as"):
        weight = weight.node.first
    return weight.sizes[2:] == (1,)


def _lengths(reads: _Reads, batch: Any, length: Any, nodes: list[Node]) -> Value:
    def call(op: Any, *args: Any, **kwargs: Any) -> Value:
        names = [argument.name for argument in op._schema.arguments]
        nodes.append(node := Node(op, dict(zip(names, args, strict=False)) | kwargs))
        node.results.append(Value(node, torch.int64))
        return node.results[0]

    read = [call(aten.amax.default, call(aten.ne.Scalar, x, 0), [2]) for x in reads.weights]
    for mask, is_added in reads.masks.items():
        seen = call(aten.amax.default, mask, [1, 2])
        if mask.dtype != torch.bool:
            seen = call(aten.logical_not.default, call(aten.le.Scalar, seen, _HIDDEN))
        if is_added:  # a query that sees no key then mixes them all
            least = call(aten.amin.default, call(aten.amax.default, mask, [3]), [1, 2])
            is_blind = call(aten.logical_not.default, call(aten.gt.Scalar, least, _SURELY_VISIBLE))
            seen = call(aten.logical_or.default, seen, call(aten.unsqueeze.default, is_blind, 1))
        read.append(seen)
    counts = call(aten.arange.start, 1, length + 1)
    ends = [call(aten.amax.default, call(aten.mul.Tensor, each, counts), [1]) for each in read]
    ends += [call(aten.add.Tensor, call(aten.amax.default, x, [1, 2]), 1) for x in reads.indices]
    lengths = call(aten.full.default, [batch], reads.least, dtype=torch.int64)
    for end in ends:
        lengths = call(aten.maximum.default, lengths, end)
    return lengths


def _needed_for(values: list[Value]) -> set[Node]:
    needed: set[Node] = set()
    for value in values:
        if value.node and value.node not in needed:
            needed.add(value.node)
            values += value.node.operands
    return needed


def _leads_only_to(graph: Graph, x: Value, nodes: set[Node]) -> bool:
    """Directly, or through views."""

    def is_harmless_view(user: Node) -> bool:
        return all(y.memory is x.memory and _leads_only_to(graph, y, nodes) for y in user.results)

    return all(user and (user in nodes or is_harmless_view(user)) for user in graph.users[x])


def skip_padding(graph: Graph) -> None:
    first = next((node for node in graph.nodes if _mask_of(node)), None)
    if first is None:
        return
    batch, _, length, _ = first.first.sizes
    if batch == length:  # the two axes could then be swapped without a change of shape
        return
    analysis = _Analysis(graph, batch, length)
    skipping = [
        node
        for node in graph.nodes
        if analysis.is_partly_read(node)
        and (_mask_of(node) or (node.name == FUSED and len(node.first.sizes) == 3))
    ]
    masks = {mask: node.name == WRITTEN for node in skipping if (mask := _mask_of(node))}
    if not masks:
        return
    analysis.reads.masks = masks
    added: list[Node] = []
    lengths = _lengths(analysis.reads, batch, length, added)
    # The masks have to be made before the first row is skipped.
    start = skipping[0].place
    early = {node for node in _needed_for([lengths]).difference(added) if node.place >= start}
    if not early.isdisjoint(skipping) or not all(node.is_pure() for node in [*early, *added]):
        return
    skippers = set(skipping)
    for node in skipping:
        is_unseen = all(_leads_only_to(graph, x, skippers) for x in node.results)
        node.update(lengths=lengths, zeros=not is_unseen)
    rest = graph.nodes[start:]
    graph.nodes[start:] = [
        *(n for n in rest if n in early),
        *added,
        *(n for n in rest if n not in early),
    ]
