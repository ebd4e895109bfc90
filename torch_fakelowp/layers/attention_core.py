"""Attention between projections that have been computed already."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .nested import is_nested, nested_like, padded


def _additive(mask: Tensor, name: str, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, float("-inf"))
    if not mask.is_floating_point():
        raise ValueError(name + " must be bool or floating point")
    # In float16, -1e9 would become infinite, and hide a row that it only shifts.
    return mask if mask.dtype == torch.float32 and like.element_size() == 2 else mask.to(like.dtype)


def merged_mask(
    attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, scores: tuple[int, int, int, int]
) -> Tensor | None:
    """Both masks as one that is added to scores of this shape. ``q`` gives the dtype."""
    batch, heads, queries, keys = scores
    mask: Tensor | None = None
    if attn_mask is not None:
        mask = _additive(attn_mask, "attn_mask", q)
        if list(mask.shape) == [batch * heads, queries, keys]:
            mask = mask.unflatten(0, (batch, heads))
        elif list(mask.shape) != [queries, keys]:
            raise RuntimeError(
                f"attn_mask has shape {mask.shape}, expected {(queries, keys)} "
                f"or {(batch * heads, queries, keys)}"
            )
    if padding is not None:
        if list(padding.shape) != [batch, keys]:
            raise RuntimeError(
                f"key_padding_mask has shape {padding.shape}, expected {(batch, keys)}"
            )
        padding = _additive(padding, "key_padding_mask", q)[:, None, None]
        mask = padding if mask is None else mask + padding
    return mask


def _batch_first(x: Tensor, batch_first: bool) -> Tensor:
    if x.dim() == 2:
        return x.unsqueeze(0)
    return x if batch_first else x.transpose(0, 1)


def _by_head(x: Tensor, heads: int, extra: Tensor | None, zero: bool) -> Tensor:
    """(batch, position, feature) as (batch, head, position, feature), with extra positions."""
    if extra is not None:
        x = torch.cat([x, extra.to(x.dtype).expand(x.size(0), 1, -1)], dim=1)
    if zero:
        x = F.pad(x, (0, 0, 0, 1))
    return x.unflatten(2, (heads, x.size(2) // heads)).transpose(1, 2)


def split_heads(
    projected: tuple[Tensor, Tensor, Tensor],
    extra_positions: tuple[Tensor | None, Tensor | None, bool],
    heads: int,
    batch_first: bool,
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    is_causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Queries, keys and values by head, and the mask to add to their scores.

    ``extra_positions`` are torch's ``bias_k``, ``bias_v`` and ``add_zero_attn``.
    """
    query, key, value = projected
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this form)
        if is_nested(query):  # as torch's encoder passes, when its first layer is still float
            if key_padding_mask is not None:
                raise RuntimeError(
                    "nested inputs have no padding, so they take no key_padding_mask"
                )
            (query, _), (key, key_padding_mask), (value, _) = map(padded, projected)
            batch_first = True
    if query.dim() not in [2, 3] or key.dim() != query.dim() or value.dim() != query.dim():
        raise RuntimeError("query, key and value must all have 2 dimensions, or all 3")
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is only a hint; pass the causal attn_mask too")
    if key_padding_mask is not None and query.dim() == 2:
        key_padding_mask = key_padding_mask.unsqueeze(0)

    bias_k, bias_v, add_zero = extra_positions
    q = _by_head(_batch_first(query, batch_first), heads, None, False)
    k = _by_head(_batch_first(key, batch_first), heads, bias_k, add_zero)
    v = _by_head(_batch_first(value, batch_first), heads, bias_v, add_zero)
    keys = _batch_first(key, batch_first).size(1)
    mask = merged_mask(attn_mask, key_padding_mask, q, (q.size(0), heads, q.size(2), keys))
    if mask is not None:
        mask = F.pad(mask, (0, k.size(2) - keys))
    return q, k, v, mask


def attend(
    heads: tuple[Tensor, Tensor, Tensor, Tensor | None],
    dropout: float,
    need_weights: bool,
    is_exact: bool,
) -> tuple[Tensor, Tensor | None]:
    """The mixed values as (batch, position, head, feature), and their weights if needed."""
    q, k, v, mask = heads
    weights: Tensor | None = None
    if need_weights:
        scores = (q / math.sqrt(q.size(3))) @ k.transpose(2, 3)
        shares = (scores if mask is None else scores + mask).softmax(-1)
        weights = F.dropout(shares, dropout).to(v.dtype)
    if is_exact and dropout == 0:
        return torch.ops.fakelowp.attention(q, k, v, mask), weights
    if weights is not None:
        return (weights @ v).transpose(1, 2), weights
    return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(1, 2), weights


def join_heads(
    mixed: Tensor, weights: Tensor | None, query: Tensor, batch_first: bool, average_weights: bool
) -> tuple[Tensor, Tensor | None]:
    """Both in the form that torch's module gives them for this query."""
    mixed, batched = mixed.flatten(2), query.dim() == 3
    if weights is not None:
        weights = weights.mean(1) if average_weights else weights
        weights = weights if batched else weights.squeeze(0)
    if not torch.jit.is_scripting():  # noqa: SIM102
        if is_nested(query):
            return nested_like(query, mixed, padded(query)[1]), weights
    return _batch_first(mixed, batch_first) if batched else mixed.squeeze(0), weights
