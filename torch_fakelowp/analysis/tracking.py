"""Watches one run of a model, so that two runs can be compared fairly."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..native.library import ops

aten = torch.ops.aten
# In torch 2.9, these take no generator.
_DRAWS_LIKE: dict[Any, Any] = {
    aten.rand_like.default: Tensor.uniform_,
    aten.randn_like.default: Tensor.normal_,
}
_SELECTIONS = (
    aten.index.Tensor,
    aten.index_select.default,
    aten.gather.default,
    aten.masked_select.default,
    aten.select.int,
)
# What torch's attention comes down to, whether a model calls that or spells it out.
_ATTENTION = (
    aten.bmm.default,
    aten.baddbmm.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._native_multi_head_attention.default,
    aten._transformer_encoder_layer_fwd.default,
    ops.attention.default,
)
_MARK = "_fakelowp_selection"


def selection_of(value: Any) -> int | None:
    """Differs between two runs if they picked different tokens for this tensor, as routers do."""
    return getattr(value, _MARK, None)


def pass_selection(source: Any, result: Any) -> None:
    if isinstance(result, Tensor) and not isinstance(result, nn.Parameter):
        setattr(result, _MARK, selection_of(source))


@cache
def _taking_a_generator(op: Any) -> Any:
    """The overload of a random operator with the same arguments and a generator, if any."""
    wanted = {argument.name for argument in op._schema.arguments} | {"generator"}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next(
        (o for o in (op, *overloads) if {a.name for a in o._schema.arguments} == wanted), None
    )


class Tracking(TorchDispatchMode):
    """Gives the run random numbers of its own, and marks the tensors that hold selected tokens.

    Two runs with one seed draw the same numbers, and the process's random state is never touched.

    A mark is a hash of the indices that selected the tokens. It follows them through later
    operators, and ends where they join an unmarked tensor, as when experts' outputs are added back.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self.has_float_attention = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or importing torch's compiler would take seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.has_float_attention |= op in _ATTENTION
        is_random = torch.Tag.nondeterministic_seeded in op.tags and kwargs.get("generator") is None
        if is_random and (seeded := _taking_a_generator(op)):
            op, kwargs = seeded, kwargs | {"generator": self._generator}
        elif is_random and (draw := _DRAWS_LIKE.get(op)):
            return draw(torch.empty_like(*args, **kwargs), generator=self._generator)
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point():
            self._mark(op, args, result)
        elif isinstance(result, (list, tuple)) and args:
            for part in result:
                pass_selection(args[0], part)
        return result

    @staticmethod
    def _mark(op: Any, args: Any, result: Tensor) -> None:
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if not tensors or result.is_nested or isinstance(result, nn.Parameter):
            return
        if op in _SELECTIONS and not isinstance(args[0], nn.Parameter):
            choices = (
                i.numpy().tobytes() if isinstance(i, Tensor) else i for i in tree_leaves(args[1:])
            )
            setattr(result, _MARK, hash((selection_of(args[0]), *choices)))
        elif torch.Tag.pointwise in op.tags:
            whole = [tensor for tensor in tensors if tensor.shape == result.shape]
            is_marked = whole and all(selection_of(tensor) is not None for tensor in whole)
            pass_selection(whole[0] if is_marked else None, result)
        else:
            pass_selection(tensors[0], result)
