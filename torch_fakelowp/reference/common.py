"""What the schemes' references share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]

# Overflow, NaN and subnormals are part of the arithmetic.
quiet = np.errstate(all="ignore")


def as_float32(values: Any) -> Floats:
    return np.asarray(values).astype(np.float32)


def relu_if(relu: bool, y: Floats) -> Floats:
    return np.where(y < 0, np.float32(0), y) if relu else y


def runs(size: int, length: int) -> list[range]:
    """0 to ``size`` in runs of ``length``, or in one run if that is 0."""
    length = length or size or 1
    return [range(start, min(start + length, size)) for start in range(0, size, length)]
