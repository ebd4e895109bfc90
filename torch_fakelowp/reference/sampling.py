"""How generating draws a token."""

from itertools import accumulate
from typing import Any

import numpy as np

from .common import as_float32, quiet
from .reductions import softmax

_WHOLE_MASS, _WORD = 2**48, 2**64


def _mixed(x: int) -> int:
    """One step of Steele, Lea and Flood's SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31


@quiet
def draw_token(
    scores: Any,
    seed: int,
    row: int,
    position: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> int:
    """For the sequence in this row of the first batch, which has ``position`` tokens so far."""
    scores = as_float32(scores)
    least = np.sort(scores)[-min(top_k or len(scores), len(scores))]
    chances = softmax(np.where(scores < least, -np.inf, scores / np.float32(temperature)))
    masses = [int(chance) for chance in chances * np.float32(_WHOLE_MASS)]
    likeliest = sorted(range(len(masses)), key=lambda token: (masses[token], token), reverse=True)
    before = accumulate((masses[token] for token in likeliest), initial=0)
    nucleus = max(int(top_p * _WHOLE_MASS), 1) if top_p < 1 else _WORD
    kept = sorted(
        token
        for token, mass in zip(likeliest, before, strict=False)
        if mass < nucleus and chances[token] >= np.float32(min_p) * chances.max()
    )
    ends = list(accumulate(masses[token] for token in kept))
    point = ends[-1] * _mixed(_mixed(_mixed(seed) + row) + position) // _WORD
    return next(token for token, end in zip(kept, ends, strict=True) if point < end)
