"""Tells, in a few microseconds, whether anything in a block has changed.

Inspecting a block takes longer than running it on one token. So it is inspected once, and each
call only checks that the same objects are still in the same places.
"""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import nn

from ..layers.exact_attention import ExactAttention
from .inspection import GLOBAL_HOOKS

# The plain attributes that fusing reads. A packed layer's options show as a new buffer.
_SETTINGS = frozenset(
    """
    training eps variance_epsilon approximate scaling is_causal layer_idx head_dim
    attention_head_size num_heads add_zero_attn bias_k bias_v norm_first activation
    """.split()
)
_forward_of = attrgetter("__class__.forward")


class Snapshot:
    """Holds neither the block nor its attributes, so that the block can hold it without a cycle."""

    def __init__(self, block: nn.Module) -> None:
        self._inner = list(block.modules())[1:]
        self._own_settings = sorted(_SETTINGS.intersection(vars(block)))
        settings = [
            (vars(m), name) for m in self._inner for name in _SETTINGS.intersection(vars(m))
        ]
        self._owners, self._names = [owner for owner, _ in settings], [name for _, name in settings]
        registries: list[Any] = [
            r for m in block.modules() for r in (m._modules, m._parameters, m._buffers)
        ]
        self._registries = [registry for registry in registries if registry]
        # For these it is enough to count: a new hook or a replaced method adds an entry.
        self._counted = [
            *GLOBAL_HOOKS,
            *(d for m in self._inner for d in (vars(m), m._forward_hooks, m._forward_pre_hooks)),
        ]
        # A model's config chooses the attention function, for all its blocks at once.
        self._attending = [m for m in self._inner if isinstance(m, ExactAttention)]
        self._objects, self._counts = self._look(block)

    def _look(self, block: nn.Module) -> tuple[list[Any], list[int]]:
        own = block.__dict__
        objects = [
            block._original_type.forward,  # type: ignore[union-attr]
            *map(_forward_of, self._inner),
            *map(ExactAttention._attention_function, self._attending),
            *map(own.get, self._own_settings),
            *map(dict.get, self._owners, self._names),
            *chain.from_iterable(map(dict.values, self._registries)),
        ]
        return objects, [len(objects), len(own), *map(len, self._counted)]

    def still_holds(self, block: nn.Module) -> bool:
        objects, counts = self._look(block)
        return counts == self._counts and all(map(is_, objects, self._objects))
