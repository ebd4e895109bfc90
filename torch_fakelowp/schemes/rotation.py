"""What the two rotated schemes share: their factors."""

import torch
from torch import Tensor

from ..native.description import factors_of
from ..native.library import ops
from .base import Config
from .plain_weight import PlainWeight


def pack_together(pairs: list[tuple[Config, PlainWeight]], moments: Tensor | None) -> list[Tensor]:
    """Weights that read the same input get the same factors, so that it is rotated only once."""
    if not all(config.rotates and not weight.by_row for config, weight in pairs):
        return [config.pack(weight) for config, weight in pairs]
    weights = [weight.floats() for _, weight in pairs]
    factors = ops.rotated_int8_factors(torch.cat(weights)) if len(weights) > 1 else None
    return [config.pack_rotated(weight, factors, moments) for config, weight in pairs]


def lasting_factors(weight: PlainWeight, old: Tensor) -> Tensor | None:
    """New factors would round every value again, so the old ones stay while they still suit."""
    if old.is_meta:
        return None
    by_tap = weight.floats().unflatten(1, (weight.taps, -1)).flatten(0, 1)
    kept, fresh = factors_of(old), ops.rotated_int8_factors(by_tap)
    suit = kept.shape == fresh.shape and bool(((kept / fresh).log2().abs() < 1).all())
    return kept if suit else fresh
