"""Multi-head attention whose projections are ordinary layers.

``nn.MultiheadAttention`` reads its weights directly and never calls a layer, so it is replaced.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..schemes import Config
from .float_layers import linear_from
from .linear import layer_type_for
from .opaque_weight import opaque_weight

INPUT_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
PROJECTIONS = (*INPUT_PROJECTIONS, "out_proj")
_SETTINGS = "embed_dim kdim vdim num_heads head_dim dropout batch_first add_zero_attn training"


def _view(parameter: Any, index: int) -> Any:
    """One third of a fused parameter."""
    if parameter is None:
        return None
    return nn.Parameter(parameter.detach().chunk(3)[index], parameter.requires_grad)


def projections_of(attention: nn.MultiheadAttention) -> dict[str, nn.Linear]:
    """torch's projections as layers, which share its memory."""
    layers = {}
    for index, name in enumerate(INPUT_PROJECTIONS):
        weight = getattr(attention, f"{name}_weight")
        weight = _view(attention.in_proj_weight, index) if weight is None else weight
        layers[name] = linear_from(weight, _view(attention.in_proj_bias, index)).train(
            attention.training
        )
    return layers | {"out_proj": attention.out_proj}


def _additive(mask: Tensor, name: str, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))
    if not mask.is_floating_point():
        raise ValueError(name + " must be bool or floating point")
    return mask.to(like.dtype)


class MultiheadAttention(nn.MultiheadAttention):
    """Stands in for ``nn.MultiheadAttention``, with the same arguments and ``forward``.

    Its children are ``q_proj``, ``k_proj``, ``v_proj`` and ``out_proj``: our layers under
    ``config``, or float ones without it. It also loads torch's keys, such as ``in_proj_weight``.
    """

    def __init__(self, *args: Any, config: Config | None = None, **kwargs: Any) -> None:
        attention = nn.MultiheadAttention(*args, **kwargs)
        self._set_up(attention)
        if config is not None:
            for name in PROJECTIONS:
                setattr(self, name, layer_type_for(config).from_float(getattr(self, name), config))
        self._release_fused_parameters()

    @classmethod
    def _around(cls, attention: nn.MultiheadAttention) -> "MultiheadAttention":
        """Shares the parameters of ``attention``."""
        self = cls.__new__(cls)
        self._set_up(attention)
        return self

    def _set_up(self, attention: nn.MultiheadAttention) -> None:
        nn.Module.__init__(self)
        for name in _SETTINGS.split():
            setattr(self, name, getattr(attention, name))
        layers = projections_of(attention)
        self.q_proj, self.k_proj, self.v_proj = (layers[name] for name in INPUT_PROJECTIONS)
        self.add_module("out_proj", layers["out_proj"])
        self.bias_k, self.bias_v = attention.bias_k, attention.bias_v
        # nn.TransformerEncoderLayer's fused path, which calls no layer, needs this to be True.
        self._qkv_same_embed_dim = False
        self._describe_fused_weights()

    def _release_fused_parameters(self) -> None:
        """Gives its own memory to whatever is still a third of a fused parameter."""
        for name in INPUT_PROJECTIONS:
            for parameter in self.get_submodule(name).parameters():
                if parameter.untyped_storage().nbytes() > parameter.nbytes:
                    parameter.data = parameter.data.clone()

    def _describe_fused_weights(self) -> None:
        like = self.q_proj.weight
        weight = opaque_weight((3 * self.embed_dim, self.embed_dim), like.dtype, like.device)
        bias = opaque_weight(weight.shape[:1], like.dtype, like.device)
        vars(self).update(
            in_proj_weight=weight, in_proj_bias=None if self.q_proj.bias is None else bias
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._describe_fused_weights()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for part in ("weight", "bias"):
            if (fused := state_dict.pop(f"{prefix}in_proj_{part}", None)) is not None:
                for name, third in zip(INPUT_PROJECTIONS, fused.tensor_split(3), strict=True):
                    state_dict[f"{prefix}{name}.{part}"] = third
        for name in INPUT_PROJECTIONS:
            if (weight := state_dict.pop(f"{prefix}{name}_weight", None)) is not None:
                state_dict[f"{prefix}{name}.weight"] = weight
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _heads(self, x: Tensor, extra: Tensor | None, zero: bool) -> Tensor:
        """(batch, position, feature) as (batch, head, position, feature), with extra positions."""
        if extra is not None:
            x = torch.cat([x, extra.to(x.dtype).expand(x.size(0), 1, -1)], dim=1)
        if zero:
            x = F.pad(x, (0, 0, 0, 1))
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int
    ) -> Tensor | None:
        """Both masks as one that is added to the scores."""
        batch, queries = q.size(0), q.size(2)
        mask: Tensor | None = None
        if attn_mask is not None:
            mask = _additive(attn_mask, "attn_mask", q)
            if list(mask.shape) == [batch * self.num_heads, queries, keys]:
                mask = mask.unflatten(0, (batch, self.num_heads))
            elif list(mask.shape) != [queries, keys]:
                raise RuntimeError(
                    f"attn_mask has shape {mask.shape}, expected {(queries, keys)} "
                    f"or {(batch * self.num_heads, queries, keys)}"
                )
        if padding is not None:
            if list(padding.shape) != [batch, keys]:
                raise RuntimeError(
                    f"key_padding_mask has shape {padding.shape}, expected {(batch, keys)}"
                )
            padding = _additive(padding, "key_padding_mask", q)[:, None, None]
            mask = padding if mask is None else mask + padding
        return mask

    def _batch_first(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return x.unsqueeze(0)
        return x if self.batch_first else x.transpose(0, 1)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.dim() not in [2, 3] or key.dim() != query.dim() or value.dim() != query.dim():
            raise RuntimeError("query, key and value must all have 2 dimensions, or all 3")
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint; pass the causal attn_mask too")
        batched = query.dim() == 3
        if key_padding_mask is not None and not batched:
            key_padding_mask = key_padding_mask.unsqueeze(0)

        q = self._heads(self._batch_first(self.q_proj(query)), None, False)
        k = self._heads(self._batch_first(self.k_proj(key)), self.bias_k, self.add_zero_attn)
        v = self._heads(self._batch_first(self.v_proj(value)), self.bias_v, self.add_zero_attn)
        keys = self._batch_first(key).size(1)
        mask = self._mask(attn_mask, key_padding_mask, q, keys)
        if mask is not None:
            mask = F.pad(mask, (0, k.size(2) - keys))

        dropout = float(self.dropout) if self.training else 0.0
        weights: Tensor | None = None
        if need_weights:
            scores = (q / math.sqrt(self.head_dim)) @ k.transpose(2, 3)
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights.squeeze(0)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)

        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out_proj(self._batch_first(mixed) if batched else mixed.squeeze(0)), weights
