"""Finds in a graph what our operators can do in fewer steps. No rewrite changes a bit.

A rewrite is a function of the graph and one node. If the node ends a pattern, the function turns it
into the fused operator. The rest of the pattern then has no user, and is dropped.
"""

from collections.abc import Callable, Iterable

from ..graph import Graph, Node
from . import attention, convolution, convolution_chain, functions, linear, padding, rows, views

Rewrite = Callable[[Graph, Node], bool]

# Each list is in the order in which its rewrites build on each other. These hold at every size.
LINEAR_REWRITES = (
    functions.use_our_norm,
    functions.find_rms_norm,
    functions.absorb_affine,
    functions.find_gelu_new,
    linear.use_fused_linear,
    linear.absorb_function,
    linear.absorb_gate,
    linear.chain,
    linear.absorb_residual,
    linear.merge_siblings,
    linear.absorb_norm,
)
_ALL = (
    views.skip_identity,
    attention.find_rope,
    attention.use_our_attention,
    attention.find_written_attention,
    attention.share_heads,
    attention.share_addend,
    views.skip_identity,
    *LINEAR_REWRITES,
    convolution.use_conv_block,
    convolution.absorb_step,
    views.share_view,
)


def apply_rewrites(graph: Graph, rewrites: Iterable[Rewrite]) -> None:
    graph.prune()
    for rule in rewrites:
        changes = [rule(graph, node) for node in graph.nodes if node.results and node.is_pure()]
        if any(changes):
            graph.prune()


def rewrite(graph: Graph) -> None:
    apply_rewrites(graph, _ALL)
    convolution.keep_channels_last(graph)
    apply_rewrites(graph, [convolution_chain.chain])
    rows.pick_rows_first(graph)
    padding.skip_padding(graph)
