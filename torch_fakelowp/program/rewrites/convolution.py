"""Gives a convolution the batch norm, the residual and the function that follow it."""

from typing import Any

from ..graph import Graph, Node, Value
from ..shapes import window_of_pool
from .functions import function_of
from .matching import both_orders, have_same_sizes, is_float32, only_made_for_one, ops

BLOCK, MAX_POOL = "fakelowp::conv_block", "fakelowp::max_pool"
_STEPS = ("mean", "addend", "function")  # in the order in which the operator takes them


def _has_channels_last(x: Value) -> bool:
    return len(x.sizes) > 3 and x.strides[1] == 1 and not x.is_contiguous


def _guard_layout(graph: Graph, x: Value) -> None:
    """torch's result has the layout of x, and ours gets that of the traced call."""
    if x.node is None or x.node.name not in (BLOCK, MAX_POOL):
        graph.guards.is_equal(x.stride(1), 1)


def use_conv_block(graph: Graph, node: Node) -> bool:
    if node.name != "fakelowp::conv" or not is_float32(node.first):
        return False
    node.become(
        ops.conv_block.default, **node.args, channels_last=_has_channels_last(node.results[0])
    )
    return True


def _steps_of(graph: Graph, node: Node) -> list[tuple[Any, dict[str, Any]]]:
    """For each way of reading the node as a step: its operand, and the operator's arguments."""
    args = node.args
    if function := function_of(node):
        return [(node.first, {"function": function})]
    if node.name == "fakelowp::batch_norm" or (node.name == "batch_norm" and not args["training"]):
        statistics = {
            "mean": args.get("mean") or args["running_mean"],
            "variance": args.get("variance") or args["running_var"],
        }
        return [
            (
                node.first,
                statistics
                | {"norm_weight": args["weight"], "norm_bias": args["bias"], "eps": args["eps"]},
            )
        ]
    sums = both_orders(node, "add")
    return [(y, {"addend": other}) for y, other in sums if have_same_sizes(graph, y, other)]


def absorb_step(graph: Graph, node: Node) -> bool:
    for y, step in _steps_of(graph, node):
        block = only_made_for_one(graph, y, BLOCK)
        if block and not any(block.args[name] for name in _STEPS[_STEPS.index(next(iter(step))) :]):
            node.become(
                block.op,
                **block.args | step | {"channels_last": _has_channels_last(node.results[0])},
            )
            return True
    return False


def use_our_max_pool(graph: Graph, node: Node) -> bool:
    """torch's has the same values, but spends most of its time on noting where each was."""
    if node.name != "max_pool2d" or node.args["ceil_mode"] or not is_float32(node.first):
        return False
    (y,) = node.results
    # Our result always has its channels last, which only a convolution is sure not to notice.
    if len(y.sizes) != 4 or not (_has_channels_last(y) or _reads_any_layout(graph, y)):
        return False
    names = ("kernel_size", "stride", "padding", "dilation")
    window = window_of_pool(*(node.args[name] for name in names))
    node.become(ops.max_pool.default, x=node.first, **dict(zip(names, window, strict=True)))
    return True


def _reads_any_layout(graph: Graph, x: Value) -> bool:
    return all(user and user.name in (BLOCK, MAX_POOL) for user in graph.users[x])


def keep_channels_last(graph: Graph) -> None:
    """Between convolutions, which work in that layout."""
    for node in graph.nodes:
        if node.name in (BLOCK, MAX_POOL):
            _guard_layout(graph, node.first)
        if node.name == BLOCK and _reads_any_layout(graph, node.results[0]):
            node.update(channels_last=True)
