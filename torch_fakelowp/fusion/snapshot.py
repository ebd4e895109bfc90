"""Tells, in a few microseconds, whether anything in a block has changed.

Inspecting a block takes longer than running it on one token. So it is inspected once, and each
call only checks that the same objects are still in the same places.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import nn

from ..layers.stand_ins import original_type
from ..layers.watching import GLOBAL_HOOKS
from .inspection import drops_out
from .parts import attention_switches
from .puppets import live_views

# The plain attributes that fusing reads. A packed layer's options show as a new buffer.
_SETTINGS = frozenset(
    """
    eps variance_epsilon approximate scaling is_causal layer_idx head_dim attention_head_size
    num_heads add_zero_attn bias_k bias_v norm_first activation
    """.split()
)
_forward_of = attrgetter("forward")


def _transformer_settings(module: nn.Module) -> Iterable[str]:
    return _SETTINGS.intersection(vars(module)) | ({"training"} if drops_out(module) else set())


def _entries_of(module: nn.Module, names: Iterable[str]) -> list[tuple[dict[str, Any], str]]:
    return [(vars(module), name) for name in (*names, "forward")] + attention_switches(module)


class Snapshot:
    """Holds neither the block nor its attributes, so that the block can hold it without a cycle."""

    def __init__(
        self,
        block: nn.Module,
        settings_of: Callable[[nn.Module], Iterable[str]] = _transformer_settings,
    ) -> None:
        modules = list(block.modules())
        self._inner = modules[1:]
        self._classes = list({original_type(block), *map(type, self._inner)})
        self._own_settings = ["training", *settings_of(block)]
        settings = [entry for m in self._inner for entry in _entries_of(m, settings_of(m))]
        self._owners, self._names = [owner for owner, _ in settings], [name for _, name in settings]
        registries: list[Any] = [
            r for m in modules for r in (m._modules, m._parameters, m._buffers)
        ]
        self._registries = [registry.values() for registry in registries if registry]
        values = [*map(vars(block).get, self._own_settings), *(d.get(n) for d, n in settings)]
        self._registries += live_views(tuple(values))
        # For these it is enough to count: a new hook or a replaced method adds an entry.
        self._counted = [
            *GLOBAL_HOOKS,
            *(d for m in self._inner for d in (vars(m), m._forward_hooks, m._forward_pre_hooks)),
        ]
        self._objects, self._counts = self._look(block)

    def _look(self, block: nn.Module) -> tuple[list[Any], list[int]]:
        own = block.__dict__
        objects = [
            *map(type, self._inner),
            *map(_forward_of, self._classes),
            *map(own.get, self._own_settings),
            *map(dict.get, self._owners, self._names),
            *chain.from_iterable(self._registries),
        ]
        return objects, [len(objects), len(own), *map(len, self._counted)]

    def still_holds(self, block: nn.Module) -> bool:
        objects, counts = self._look(block)
        return counts == self._counts and all(map(is_, objects, self._objects))
