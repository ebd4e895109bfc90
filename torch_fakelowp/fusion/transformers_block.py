"""A block of transformers, fused. Its family says where the parts are."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..conversion.families import family_of
from ..layers.weight.functions import is_tracing
from .block import PROBE_SHAPE, FusedBlock, probe_values
from .cache import Room, growable_layer, past_length
from .operands import Operands

_CACHE_NAMES = frozenset({"cache", "past_key_values"})  # it was renamed during transformers 5
# Arguments that fusing serves, and those that every family's own code passes over.
_SERVED = _CACHE_NAMES | frozenset(
    """
    hidden_states attention_mask position_embeddings
    position_ids cache_position use_cache return_dict output_hidden_states num_items_in_batch
    """.split()
)


def _is_in_use(name: str, value: Any) -> bool:
    return value is not None and not (name == "output_attentions" and not value)


class FusedTransformersBlock(FusedBlock):
    _argument_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._family = family_of(cls._original_type)  # type: ignore[assignment]
        parameters = inspect.signature(cls._original_type.forward).parameters.values()
        cls._argument_names = tuple(
            p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD
        )[1:]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._argument_names, args, strict=False), **kwargs)
        is_served = len(given) == len(args) + len(kwargs) and (
            _SERVED.issuperset(given)
            or not any(_is_in_use(n, given[n]) for n in given.keys() - _SERVED)
        )
        operands = self._operands_for(given.get("hidden_states"), given) if is_served else None
        y = None if operands is None else self._fused(operands, given)
        return self._original_type.forward(self, *args, **kwargs) if y is None else y

    def _fused(self, operands: Operands, given: dict[str, Any]) -> Tensor | None:
        """``None`` if the call turns out to need the original code."""
        x, mask, attention = given["hidden_states"], given.get("attention_mask"), operands.attention
        angles = given.get("position_embeddings") if self._family.is_rotary else (None, None)
        if angles is None or x.dim() != 3:
            return None
        # As under "sdpa", a mask that is given says everything.
        is_causal = attention.is_causal and mask is None
        cache = given.get("cache", given.get("past_key_values"))
        if cache is None or _CACHE_NAMES.isdisjoint(self._argument_names):
            return operands.run(x, mask, is_causal, angles)
        layer = None if is_tracing() else growable_layer(cache, attention.layer_idx)
        if layer is None:
            return None
        past, count = past_length(layer), x.size(1)
        if past and ((is_causal and count > 1) or self._needs_gradient(layer)):
            return None
        room = Room.behind(layer, x, operands.key_heads, operands.head_size)
        keys, values = room.extended(past, count)
        y = operands.run(x, mask, is_causal, angles, (keys, values))
        room.publish(layer, keys, values, count)
        return y

    @staticmethod
    def _needs_gradient(layer: Any) -> bool:
        return torch.is_grad_enabled() and (layer.keys.requires_grad or layer.values.requires_grad)

    def _try_both_ways(self, operands: Operands, x: Tensor, hidden: Tensor) -> tuple[Any, Any]:
        mask = ~hidden[:, None, None].expand(-1, 1, x.size(1), -1)
        given: dict[str, Any] = {"hidden_states": x, "attention_mask": mask}
        if self._family.is_rotary:
            given["position_embeddings"] = probe_values(
                2, *PROBE_SHAPE, operands.head_size
            ).unbind()
        return self._fused(operands, given), self._original_type.forward(self, **given)
