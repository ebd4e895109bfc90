"""Finds rotary positions, and attention in both of its spellings."""

from typing import Any

import torch

from ..graph import Graph, Node, Value
from ..numbers import example_of
from ..shapes import ATTENTIONS, WRITTEN, permutation_of
from .matching import is_float32, made_by, match, only_made_for_one, ops

_HALVES = ("cat", [("neg", "second"), "first"], "dim")
_ROPE = ("add", ("mul", "x", "cos"), ("mul", _HALVES, "sin"))
_TRANSPOSES = ("transpose", "permute", "mT")


def _is_heads(*values: Any) -> bool:
    return all(isinstance(x, Value) and len(x.sizes) == 4 for x in values)


def _are_halves_of(x: Value, first: Value, second: Value) -> bool:
    size = x.sizes[3]
    if type(size) is not int or not first.sizes == second.sizes == (*x.sizes[:3], size / 2):
        return False
    if chunk := made_by(first, "chunk"):
        return chunk.first is x and chunk.results == [first, second]
    starts = (0, None), (size // 2, -size // 2)
    slices = [made_by(half, "slice") for half in (first, second)]
    return all(
        s and s.first is x and s.args["start"] in start and s.args["step"] == 1
        for s, start in zip(slices, starts, strict=True)
    )


def find_rope(_: Graph, node: Node) -> bool:
    found = match(_ROPE, node.results[0])
    if not found or found["dim"] not in (-1, 3):
        return False
    x, cos, sin = found["x"], found["cos"], found["sin"]
    if not is_float32(x, cos, sin) or not _is_heads(x) or x.sizes != node.results[0].sizes:
        return False
    are_shared = all(len(t.sizes) < 3 or t.sizes[-3] == 1 for t in (cos, sin))  # by the heads
    # Our result has a position's heads side by side, and torch's has the layout of x.
    if (
        are_shared
        and x.strides[1] < x.strides[2]
        and _are_halves_of(x, found["first"], found["second"])
    ):
        node.become(ops.rope.default, x=x, cos=cos, sin=sin)
        return True
    return False


def _by_position(graph: Graph, node: Node, name: str) -> Node | None:
    """The operator whose heads this node puts side by side, as ours give them."""
    is_regrouped = node.name in _TRANSPOSES and permutation_of(node) == [0, 2, 1, 3]
    return only_made_for_one(graph, node.first, name) if is_regrouped else None


def use_our_attention(graph: Graph, node: Node) -> bool:
    """The exact mode would call the same operator, after many views for the unusual cases."""
    if not (torchs := _by_position(graph, node, "scaled_dot_product_attention")):
        return False
    q, k, v, mask, _, is_causal, scale, shares_heads = torchs.args.values()
    if not _is_heads(q, k, v) or q.dtype == torch.float64 or (mask and len(mask.sizes) > 4):
        return False
    pairs = [(q.sizes[0], k.sizes[0]), (k.sizes[0], v.sizes[0]), (k.sizes[1], v.sizes[1])]
    if not shares_heads:
        pairs.append((q.sizes[1], k.sizes[1]))
    if (
        is_causal
    ):  # torch lines the first query up with the first key, and we the last with the last
        pairs.append((q.sizes[2], k.sizes[2]))
    if (is_causal and mask) or not all(graph.guards.is_equal(*pair) for pair in pairs):
        return False
    ours = ops.integer_attention if "::_exact_int_" in torchs.op.name() else ops.attention
    node.become(ours.default, query=q, key=k, value=v, mask=mask, causal=is_causal, scale=scale)
    return True


def _unscaled(graph: Graph, scores: Any) -> tuple[Any, dict[str, Any]]:
    step = only_made_for_one(graph, scores, "mul", "div")
    if not step or type(step.args["other"]) not in (int, float) or step.args.get("rounding_mode"):
        return scores, {}
    return step.first, {"scale": float(step.args["other"]), "divide": step.name == "div"}


def find_written_attention(graph: Graph, node: Node) -> bool:
    mix = _by_position(graph, node, "matmul")
    softmax = mix and only_made_for_one(graph, mix.first, "softmax")
    if not mix or not softmax or softmax.args["dim"] not in (-1, 3):
        return False
    scores, addends = softmax.first, list[Any]()
    while (add := only_made_for_one(graph, scores, "add")) and add.args["alpha"] == 1:
        addends.insert(0, add.args["other"])
        scores = add.first
    scores, scaling = _unscaled(graph, scores)
    product = only_made_for_one(graph, scores, "matmul")
    turned = product and made_by(product.args["other"], *_TRANSPOSES)
    if not product or not turned or permutation_of(turned) != [0, 1, 3, 2]:
        return False
    q, k, v = product.first, turned.first, mix.args["other"]
    if not _is_heads(q, k, v) or not is_float32(q, k, v, mix.first, *addends):
        return False
    if scores.sizes != mix.first.sizes or example_of(k.sizes[2]) == 0:
        return False
    if not all(graph.guards.is_equal(q.sizes[dim], x.sizes[dim]) for x in (k, v) for dim in (0, 1)):
        return False
    node.become(ops.written_attention.default, query=q, key=k, value=v, addends=addends, **scaling)
    return True


def share_addend(graph: Graph, node: Node) -> bool:
    """MPNet copies its bias for each sequence, where our operator would broadcast it."""
    expansion = node.name == "contiguous" and made_by(node.first, "expand")
    y = node.results[0]
    if not expansion or not all(
        user and user.name == WRITTEN and y not in list(user.args.values())[:3]
        for user in graph.users[y]
    ):
        return False
    node.update(self=expansion.first)
    y.sizes = expansion.first.sizes
    return True


def _unrepeated(x: Value) -> Value | None:
    """What transformers' ``repeat_kv`` was given, if that made x."""
    found = match(("reshape", ("expand", "spread")), x)
    source = found and made_by(found["spread"], "unsqueeze")
    if not source or source.args["dim"] != 2 or not _is_heads(heads := source.first):
        return None
    expanded = x.node.first.sizes  # type: ignore[union-attr]
    fits = len(expanded) == 5 and (*expanded[:2], *expanded[3:]) == heads.sizes
    merged = fits and (expanded[0], expanded[1] * expanded[2], *expanded[3:])
    return heads if x.sizes == merged else None


def share_heads(_: Graph, node: Node) -> bool:
    """Our operators let several query heads read one key head, so that needs no copies."""
    if node.name not in ATTENTIONS:
        return False
    key, value = (_unrepeated(node.args[name]) for name in ("key", "value"))
    if key and value and key.sizes[1] == value.sizes[1]:
        node.update(key=key, value=value)
        return True
    return False
