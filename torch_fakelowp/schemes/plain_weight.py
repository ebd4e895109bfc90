"""A weight before it is packed."""

from dataclasses import dataclass

import torch
from torch import Tensor

# An ordinary weight fits float16. Its sides are at most half of what the operators allow, which
# leaves room for padding.
_SAFE_MAGNITUDE = 65504
_SAFE_SIDE = 2**23
_SAFE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass(frozen=True)
class PlainWeight:
    """``values`` has a row for each output. With a scale and a zero point, it holds integers."""

    values: Tensor
    scale: Tensor | None = None
    zero_point: Tensor | None = None
    taps: int = 1  # a row is this many pixels, which a rotated scheme rotates one by one
    by_row: bool = False  # rows will only be looked up, so each is stored in one piece

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype if self.scale is None else torch.float32

    def floats(self) -> Tensor:
        if self.scale is None or self.zero_point is None:
            return self.values
        return (self.values.float() - self.zero_point[:, None]) * self.scale[:, None].float()

    def is_ordinary(self) -> bool:
        """Whether its type, size and values are far from every limit. It takes one quick read."""
        values = self.values
        if not (values.is_cpu and values.layout == torch.strided and values.dtype in _SAFE_DTYPES):
            return False
        if not all(0 < side <= _SAFE_SIDE for side in values.shape):
            return False
        return values.amin().item() >= -_SAFE_MAGNITUDE and values.amax().item() <= _SAFE_MAGNITUDE
