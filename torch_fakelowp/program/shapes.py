"""The sizes of the common operators' results, in terms of the sizes of the program's inputs.

A size that no rule gives is read from the result when the program runs. So a rule is never needed
for a right answer. It lets a rewrite see that two sizes agree, and drop a tensor of which only the
size is read.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..native.shapes import bytes_in_row, features_in_row
from .graph import Node, Value
from .numbers import Guards, Number, example_of, floordiv

# None stands for a size that has to be read.
Sizes = Sequence[Any]
_RULES: dict[str, Callable[..., Sizes | None]] = {}
# torch does not tag these as pointwise.
_POINTWISE = frozenset(
    """
    where masked_fill gelu rsub __and__ __or__ __xor__ multiply divide true_divide floor_divide
    hardswish hardsigmoid hardtanh leaky_relu relu6 elu softplus mish
    """.split()
)
_LIKE_FIRST = """
    alias detach clone contiguous to type_as layer_norm rms_norm group_norm batch_norm softmax
    log_softmax cumsum tril triu flip roll zeros_like ones_like full_like empty_like scatter
    index_put index_add fakelowp::norm fakelowp::apply_function fakelowp::batch_norm
    fakelowp::attention_weights fakelowp::_without_reserve
    """
WRITTEN = "fakelowp::written_attention"
ATTENTIONS = ("fakelowp::attention", "fakelowp::integer_attention", WRITTEN)
PACKED_LINEARS = frozenset(
    f"fakelowp::{scheme}_linear"
    for scheme in "rotated_int8 int4 int8 sparse float fp16 tensor_core".split()
)


def _rule(names: str) -> Any:
    """The function gets the guards, and then the operator's arguments."""

    def register(rule: Any) -> Any:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in node.op.tags or node.name in _POINTWISE


def _spliced(sizes: Sizes, dim: int, *middle: Any, count: int = 1) -> Sizes:
    dim %= len(sizes) + 1 - min(count, 1)
    return (*sizes[:dim], *middle, *sizes[dim + count :])


def _common(guards: Guards, sizes: Sizes) -> Any:
    """The size to which these broadcast."""
    stretched = [size for size in sizes if example_of(size) != 1] or [s for s in sizes if s != 1]
    common = min(stretched, key=lambda size: isinstance(size, Number), default=1)
    for size in (size for size in sizes if size != 1):
        guards.is_equal(size, common if example_of(size) == example_of(common) else 1)
    return common


def _broadcast(guards: Guards, *shapes: Sizes) -> Sizes:
    rank = max(map(len, shapes))
    padded = ((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes)
    return [_common(guards, sizes) for sizes in zip(*padded, strict=True)]


@_rule(_LIKE_FIRST)
def _like_first(_: Guards, x: Value, *__: Any) -> Sizes:
    return x.sizes


@_rule("view_as reshape_as expand_as")
def _like_second(_: Guards, __: Value, other: Value) -> Sizes:
    return other.sizes


def _inferred(guards: Guards, sizes: Sizes, total: Any) -> Sizes:
    """With -1 divided out. A factor that both have goes first, since it may be a sum."""
    wanted = [-1 if guards.is_equal(size, -1) else size for size in sizes]
    factors, known = list(total), []
    for size in (size for size in wanted if size != -1):
        if size in factors:
            factors.remove(size)
        else:
            known.append(size)
    return [floordiv(math.prod(factors), math.prod(known)) if s == -1 else s for s in wanted]


@_rule("view reshape")
def _view(guards: Guards, x: Value, sizes: Any) -> Sizes | None:
    return _inferred(guards, sizes, x.sizes) if isinstance(sizes, list) else None


@_rule("unflatten")
def _unflatten(guards: Guards, x: Value, dim: int, sizes: Sizes) -> Sizes:
    return _spliced(x.sizes, dim, *_inferred(guards, sizes, [x.sizes[dim]]))


@_rule("flatten")
def _flatten(_: Guards, x: Value, first: int, last: int) -> Sizes | None:
    merged = x.sizes[first:][: last % len(x.sizes) - first % len(x.sizes) + 1] if x.sizes else ()
    return _spliced(x.sizes, first, math.prod(merged), count=len(merged))


@_rule("expand")
def _expand(guards: Guards, x: Value, sizes: Sizes, *_: Any) -> Sizes:
    own = (1,) * (len(sizes) - len(x.sizes)) + x.sizes
    return [old if guards.is_equal(new, -1) else new for old, new in zip(own, sizes, strict=True)]


@_rule("repeat")
def _repeat(_: Guards, x: Value, counts: Sizes) -> Sizes:
    own = (1,) * (len(counts) - len(x.sizes)) + x.sizes
    return [size * count for size, count in zip(own, counts, strict=True)]


def permutation_of(node: Node) -> list[int] | None:
    """For each axis of the result, that of the operand."""
    if node.name not in ("permute", "transpose", "t", "mT") or not node.first.sizes:
        return None
    order = list(range(len(node.first.sizes)))
    if node.name == "permute":
        return [order[dim] for dim in node.args["dims"]]
    a, b = node.args.get("dim0", -1), node.args.get("dim1", len(order) - 2)
    order[a], order[b] = order[b], order[a]
    return order


@_rule("unsqueeze")
def _unsqueeze(_: Guards, x: Value, dim: int) -> Sizes:
    return _spliced(x.sizes, dim, 1, count=0)


@_rule("squeeze")
def _squeeze(guards: Guards, x: Value, dims: Any = None) -> Sizes:
    """This rule is needed after all, since its guards fix the result's number of dimensions."""
    rank = len(x.sizes)
    given = range(rank) if dims is None else dims if isinstance(dims, list) else [dims]
    chosen = {dim % max(rank, 1) for dim in given}
    return [s for dim, s in enumerate(x.sizes) if not (dim in chosen and guards.is_equal(s, 1))]


@_rule("select unbind")
def _select(_: Guards, x: Value, dim: int, *__: Any) -> Sizes:
    return _spliced(x.sizes, dim)


@_rule("narrow")
def _narrow(_: Guards, x: Value, dim: int, __: Any, length: Any) -> Sizes:
    return _spliced(x.sizes, dim, length)


@_rule("slice")
def _slice(guards: Guards, x: Value, dim: int, start: Any, end: Any, step: Any) -> Sizes:
    size = x.sizes[dim]
    bounds = [start or 0, size if end is None or example_of(end) >= 2**62 else end]
    first, last = (bound + size if guards.is_less(bound, 0) else bound for bound in bounds)
    if not any(isinstance(x, Number) for x in (size, *bounds, step)):
        return _spliced(x.sizes, dim, len(range(size)[start:end:step]))
    # Once a bound has been seen out of range, the size is read, so that it needs no guard.
    steps = [(0, first), (first, last), (last, size)]
    if any(example_of(b) < example_of(a) for a, b in steps):
        return _spliced(x.sizes, dim, None)
    for a, b in steps:
        guards.is_less(b, a)
    return _spliced(x.sizes, dim, floordiv(last - first + step - 1, step))


@_rule("cat concat concatenate")
def _cat(guards: Guards, parts: list[Value], dim: int) -> Sizes | None:
    shapes = [part.sizes for part in parts if part.sizes != (0,)]  # torch passes over those
    if len({len(shape) for shape in shapes}) != 1:
        return None
    # The operator checks that the other sizes agree, so any will do.
    columns = list(zip(*shapes, strict=True))
    others = [min(sizes[::-1], key=lambda size: isinstance(size, Number)) for sizes in columns]
    return _spliced(others, dim, sum(columns[dim]))


@_rule("fakelowp::_append")
def _append(guards: Guards, past: Value, added: Value) -> Sizes | None:
    return _cat(guards, [past, added], 2)


@_rule("stack")
def _stack(_: Guards, parts: list[Value], dim: int) -> Sizes:
    return _spliced(parts[0].sizes, dim, len(parts), count=0)


@_rule("sum mean amax amin argmax argmin any all")
def _reduced(_: Guards, x: Value, dims: Any = None, keeps: Any = False, *__: Any) -> Sizes | None:
    dims = [dims] if type(dims) is int else dims
    if not isinstance(dims, list) or not dims or not x.sizes:
        return None
    axes = {dim % len(x.sizes) for dim in dims}
    return [1 if dim in axes else s for dim, s in enumerate(x.sizes) if keeps or dim not in axes]


@_rule("zeros ones empty full")
def _made(_: Guards, sizes: Sizes, *__: Any) -> Sizes:
    return sizes


@_rule("new_zeros new_ones new_empty new_full")
def _made_like(_: Guards, __: Value, sizes: Sizes, *___: Any) -> Sizes:
    return sizes


@_rule("arange")
def _arange(_: Guards, *arguments: Any) -> Sizes | None:
    """The four options of a new tensor come last."""
    bounds = (0, *arguments[:-4]) if len(arguments) == 5 else arguments[:-4]
    is_simple = all(type(example_of(x)) is int for x in bounds) and bounds[2:] in ((), (1,))
    return [bounds[1] - bounds[0]] if is_simple else None


@_rule("gather")
def _gather(_: Guards, __: Value, ___: int, index: Value, *____: Any) -> Sizes:
    return index.sizes


@_rule("embedding")
def _embedding(_: Guards, table: Value, indices: Value, *__: Any) -> Sizes:
    return (*indices.sizes, table.sizes[1])


@_rule("fakelowp::embedding")
def _packed_embedding(_: Guards, indices: Value, __: Value, features: int) -> Sizes:
    return (*indices.sizes, features)


@_rule("linear")
def _linear(_: Guards, x: Value, weight: Value, bias: Value | None) -> Sizes | None:
    return None if bias and len(bias.sizes) > 1 else (*x.sizes[:-1], *weight.sizes[:-1])


@_rule(" ".join(PACKED_LINEARS))
def _packed_linear(_: Guards, x: Value, packed: Value, *__: Any) -> Sizes:
    return (*x.sizes[:-1], packed.sizes[0] - 1)


@_rule("matmul mm bmm")
def _matmul(guards: Guards, a: Value, b: Value) -> Sizes | None:
    if len(a.sizes) < 2 or len(b.sizes) < 2:
        return None
    return (*_broadcast(guards, a.sizes[:-2], b.sizes[:-2]), a.sizes[-2], b.sizes[-1])


@_rule("scaled_dot_product_attention")
def _attention(guards: Guards, q: Value, k: Value, v: Value, *_: Any) -> Sizes | None:
    if not len(q.sizes) == len(k.sizes) == len(v.sizes) == 4:
        return None
    batch = _common(guards, [q.sizes[0], k.sizes[0], v.sizes[0]])
    return (
        batch,
        None if guards.is_less(q.sizes[1], k.sizes[1]) else q.sizes[1],
        q.sizes[2],
        v.sizes[3],
    )


@_rule(" ".join(ATTENTIONS))
def _our_attention(_: Guards, q: Value, __: Value, v: Value, *___: Any) -> Sizes:
    width = features_in_row("values", v.sizes[3]) if v.dtype == torch.uint8 else v.sizes[3]
    return q.sizes[0], q.sizes[2], q.sizes[1], width


@_rule("fakelowp::quantize_heads")
def _quantized_heads(_: Guards, x: Value, kind: str) -> Sizes:
    width = x.sizes[3]
    return *x.sizes[:3], bytes_in_row(kind, width) if type(width) is int else None


@_rule("fakelowp::dequantize_heads")
def _dequantized_heads(_: Guards, x: Value, __: str, features: Any) -> Sizes:
    return *x.sizes[:3], features


def _windows(sizes: Sizes, *settings: Sizes) -> Sizes:
    return [
        floordiv(size + 2 * padding - (taps - 1) * dilation - 1, stride) + 1
        for size, taps, stride, padding, dilation in zip(sizes, *settings, strict=True)
    ]


@_rule("fakelowp::conv")
def _conv(_: Guards, x: Value, packed: Value, __: Any, *settings: Any) -> Sizes:
    return x.sizes[0], packed.sizes[0] - 1, *_windows(x.sizes[2:], *settings[:4])


def window_of_pool(kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> list[Any]:
    """One number may stand for both axes, and the stride may be left out."""
    return [(sizes * 2)[:2] for sizes in (kernel_size, stride or kernel_size, padding, dilation)]


@_rule("max_pool2d")
def _max_pool(_: Guards, x: Value, *settings: Any) -> Sizes | None:
    *window, rounds_up = settings
    return None if rounds_up else (*x.sizes[:-2], *_windows(x.sizes[-2:], *window_of_pool(*window)))


def has_fixed_parts(node: Node) -> bool:
    """Whether it cuts a tensor at the same places in every call."""
    if node.name not in ("split", "split_with_sizes", "chunk", "unbind"):
        return False
    return node.operands == [node.first] and type(node.first.sizes[node.args["dim"]]) is int


def sizes_of_result(guards: Guards, node: Node, example: Sequence[int]) -> Sizes:
    """``example`` has those of the traced call."""
    sizes: Sizes | None = None
    if isinstance(node.first, torch.Tensor):  # a constant
        sizes = example
    elif node.name in _RULES:
        sizes = _RULES[node.name](guards, *node.args.values())
    elif order := permutation_of(node):
        sizes = [node.first.sizes[dim] for dim in order]
    elif node.name in ("split", "split_with_sizes", "chunk"):
        dim = node.args["dim"]
        sizes = _spliced(node.first.sizes, dim, example[dim] if has_fixed_parts(node) else None)
    elif is_pointwise(node) and len(node.args) > (node.name == "where"):
        tensors = [x.sizes for x in node.args.values() if isinstance(x, Value)]
        sizes = _broadcast(guards, (), *tensors)
    if sizes is None or len(sizes) != len(example):
        return [None] * len(example)
    return [s if example_of(s) == n else None for s, n in zip(sizes, example, strict=True)]
