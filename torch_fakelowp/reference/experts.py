"""What a mixture of experts does around a scheme's linear layer."""

from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet
from .functions import apply_function


@quiet
def experts_linear(
    results: Any, experts: Any, shares: Any = None, gate: str | None = None
) -> Floats:
    """``results`` has every expert's result for each slot: (tokens, slots, experts, outputs)."""
    results, experts = as_float32(results), np.asarray(experts)
    is_used = experts < results.shape[2]
    chosen = np.take_along_axis(results, np.where(is_used, experts, 0)[..., None, None], 2)[:, :, 0]
    if gate is not None:
        first, second = np.split(chosen, 2, axis=-1)
        chosen = apply_function(first, gate) * second
    if shares is None:
        return np.where(is_used[..., None], chosen, np.float32(0))
    sums = np.zeros((len(chosen), chosen.shape[2]), np.float32)
    for token, slot in np.argwhere(is_used)[np.argsort(experts[is_used], kind="stable")]:
        sums[token] += as_float32(shares)[token, slot] * chosen[token, slot]
    return sums
