"""What stands behind a `PackedWeight`."""

from abc import ABC, abstractmethod
from typing import ClassVar
from weakref import WeakSet

import torch
from torch import Tensor

from .weight_products import Convolve, Multiply


class WeightSource(ABC):
    """Values that are not kept as a tensor, but can be read and written as a whole."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device

    @abstractmethod
    def values(self) -> Tensor:
        """A new contiguous tensor."""

    def read(self) -> Tensor:
        """The values, for a user who is about to compute with them."""
        return self.values()

    def values_to_change(self) -> Tensor:
        return self.values()

    @abstractmethod
    def write(self, values: Tensor) -> None:
        """Every view sees the new values."""

    def replace(self, values: Tensor) -> "WeightSource":
        """For ``weight.data = values``. Returns the source that the weight has from then on."""
        self.write(values)
        return self

    def multiplier(self) -> Multiply | None:
        """Computes a linear layer's result without unpacking, if that can be done."""
        return None

    def convolver(self) -> Convolve | None:
        """Likewise for a convolution."""
        return None

    def address(self) -> int:
        """Equal for weights that are tied."""
        return id(self)


class CastSource(WeightSource):
    """A weight in another float type. The copy is put off, since a product does not need it."""

    _put_off: ClassVar["WeakSet[CastSource]"] = WeakSet()

    def __init__(self, original: WeightSource, dtype: torch.dtype) -> None:
        super().__init__(original.shape, dtype, original.device)
        self._original = original
        self._copy: Tensor | None = None
        self._put_off.add(self)

    @classmethod
    def make_all_copies(cls) -> None:
        """Call it before any weight changes, since a copy must keep the old values."""
        for cast in list(cls._put_off):
            cast.write(cast.values())

    def values(self) -> Tensor:
        return self._original.values().to(self.dtype) if self._copy is None else self._copy.clone()

    def read(self) -> Tensor:
        return self._original.read().to(self.dtype) if self._copy is None else self._copy.clone()

    def write(self, values: Tensor) -> None:
        self._copy = values.detach().to(self.dtype).clone(memory_format=torch.contiguous_format)
        self._put_off.discard(self)

    def multiplier(self) -> Multiply | None:
        return self._original.multiplier() if self._copy is None else None

    def convolver(self) -> Convolve | None:
        return self._original.convolver() if self._copy is None else None
