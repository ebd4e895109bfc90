"""Grows each linear layer into a ``fused_linear``, by one step of that operator at a time."""

from typing import Any

import torch

from ..graph import Graph, Node, Value
from ..shapes import PACKED_LINEARS
from .functions import function_of
from .matching import both_orders, have_same_sizes, is_float32, is_row_of, only_made_for_one, ops

FUSED = "fakelowp::fused_linear"
SCHEME_OPTIONS = "activations accumulate spill chunk bias_first gpu promote".split()
_STEPS = ("function", "gated", "chained", "residual", "norm")
_MOST_LAYERS = 4
_NO_BIAS = torch.empty(0, device="cpu")


def _is_plain_linear(graph: Graph, node: Node) -> bool:
    args = node.args
    if node.name == "linear":
        is_usual = is_float32(node.first, args["weight"]) and len(args["weight"].sizes) == 2
        return is_usual and (
            args["bias"] is None or is_row_of(graph, args["bias"], node.results[0])
        )
    if node.name not in PACKED_LINEARS or (args.get("alpha", 1), args.get("beta", 1)) != (1, 1):
        return False
    return args["bias"] is None or len(args["bias"].sizes) == 1


def use_fused_linear(graph: Graph, node: Node) -> bool:
    if not _is_plain_linear(graph, node) or 0 in (node.first.sizes[-1], node.results[0].sizes[-1]):
        return False
    args = node.args
    node.become(
        ops.fused_linear.default,
        x=node.first,
        weights=[args.get("packed") or args["weight"]],
        biases=[args["bias"] or _NO_BIAS],
        function="relu" if args.get("relu") else None,
        **{name: args[name] for name in SCHEME_OPTIONS if name in args},
    )
    return True


def _has_only(node: Node, *steps: str) -> bool:
    return not any(node.args[step] for step in _STEPS if step not in steps)


def _absorbable(graph: Graph, x: Any, *steps: str) -> Node | None:
    """The layer that gives x, if it has taken no steps but these."""
    node = only_made_for_one(graph, x, FUSED)
    return (
        node
        if node and is_float32(x) and len(node.results) == 1 and _has_only(node, *steps)
        else None
    )


def _joined(first: Node, second: Node) -> dict[str, Any] | None:
    """The arguments for both nodes' layers, if one operator can take them."""
    both = {name: first.args[name] + second.args[name] for name in ("weights", "biases")}
    agree = all(first.args[name] == second.args[name] for name in SCHEME_OPTIONS)
    return first.args | both if agree and len(both["weights"]) <= _MOST_LAYERS else None


def absorb_function(graph: Graph, node: Node) -> bool:
    if (function := function_of(node)) and (layer := _absorbable(graph, node.first)):
        node.become(layer.op, **layer.args | {"function": function})
        return True
    return False


def absorb_gate(graph: Graph, node: Node) -> bool:
    for a, b in both_orders(node, "mul"):
        gate, up = _absorbable(graph, a, "function"), _absorbable(graph, b)
        if (
            gate
            and up
            and gate.first is up.first
            and a.sizes == b.sizes
            and (args := _joined(gate, up))
        ):
            node.become(gate.op, **args | {"gated": True})
            return True
    return False


def chain(graph: Graph, node: Node) -> bool:
    """The wide result between the two layers of a feed-forward block then stays in the cache."""
    before = (
        node.name == FUSED
        and _has_only(node)
        and _absorbable(graph, node.first, "function", "gated")
    )
    if before and (args := _joined(before, node)):
        node.become(node.op, **args | {"chained": True})
        return True
    return False


def absorb_residual(graph: Graph, node: Node) -> bool:
    for y, residual in both_orders(node, "add"):
        layer = _absorbable(graph, y, "function", "gated", "chained")
        if layer and node.results[0].is_contiguous and have_same_sizes(graph, y, residual):
            node.become(layer.op, **layer.args | {"residual": residual})
            return True
    return False


def merge_siblings(graph: Graph, node: Node) -> bool:
    """Layers that read one input, such as queries, keys and values, prepare it once."""
    if node.name != FUSED or not _has_only(node):
        return False
    # It moves up to its sibling, where only the program's inputs are sure to exist.
    if any(isinstance(x, Value) and x.node for x in node.args["weights"] + node.args["biases"]):
        return False
    for other in graph.users[node.first]:
        is_sibling = (
            other
            and other.place < node.place
            and other.name == FUSED
            and other.results
            and other.first is node.first
        )
        if (
            other
            and is_sibling
            and other.is_pure()
            and _has_only(other)
            and (args := _joined(other, node))
        ):
            other.update(**args)
            other.results += node.results
            node.results[0].node, node.results = other, []
            return True
    return False


def _norm_arguments(norm: Node, is_first: bool) -> dict[str, Any]:
    args = norm.args
    kind = "layer" if args["center"] else "rms"
    return {
        "norm": kind,
        "norm_weight": args["weight"],
        "norm_bias": args["bias"],
        "eps": args["eps"],
        "norm_first": is_first,
    }


def absorb_norm(graph: Graph, node: Node) -> bool:
    """Into the layers that read it if it can, since those then never store it."""
    if node.name != "fakelowp::norm" or not is_float32(node.first):
        return False
    (y,) = node.results
    user = graph.users[y][0] if len(graph.users[y]) == 1 else None
    if user and user.name == FUSED and user.first is y and not user.args["norm"] and user.is_pure():
        user.update(x=node.first, **_norm_arguments(node, True))
    elif layer := _absorbable(graph, node.first, "function", "gated", "chained", "residual"):
        node.become(layer.op, **layer.args | _norm_arguments(node, False))
    else:
        return False
    return True
