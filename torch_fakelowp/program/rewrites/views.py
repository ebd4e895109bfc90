"""Drops the operators that only pass a tensor on."""

from ..graph import Graph, Node, Value
from ..shapes import ATTENTIONS
from .matching import made_by

_CONTIGUOUS = (*ATTENTIONS, "layer_norm")
_CHEAP_VIEWS = ("unsqueeze", "slice", "select", "expand")


def _is_contiguous(x: Value) -> bool:
    """In every call."""
    while reshape := made_by(x, "view", "reshape", "flatten"):
        x = reshape.first
    return bool(made_by(x, *_CONTIGUOUS))


def skip_identity(graph: Graph, node: Node) -> bool:
    may_be_whole = node.name in ("slice", "view", "reshape", "expand") and "dtype" not in node.args
    is_whole = may_be_whole and node.first.sizes == node.results[0].sizes
    is_laid_out = (
        node.name == "contiguous" and node.results[0].is_contiguous and _is_contiguous(node.first)
    )
    if not (node.name in ("alias", "detach") or is_whole or is_laid_out):
        return False
    graph.substitute(node.results[0], node.first)
    return True


def share_view(graph: Graph, node: Node) -> bool:
    """Each layer takes the same views of the mask and of the rotary tables."""
    for other in graph.users[node.first] if node.name in _CHEAP_VIEWS else ():
        if (
            other
            and other.place < node.place
            and (other.op, other.args) == (node.op, node.args)
            and graph.users[other.results[0]]
        ):
            graph.substitute(node.results[0], other.results[0])
            return True
    return False
