"""What stands behind a `PackedWeight` and its views."""

import warnings
from abc import ABC, abstractmethod
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from ...native.library import ops
from .convolution import conv_settings
from .spec import WeightSpec, plain_weight

# Marks a tensor whose memory is another model's, and must not be written to.
BORROWED = "_fakelowp_borrowed"
# The least share of an update that has to survive rounding.
LEAST_KEPT = 0.9
# Of a doubled change that is as large as rounding errors are, rounding keeps about 0.75.
_LEAST_KEPT_OF_DOUBLE = 0.4
_FLOAT_NOISE = 1e-6
MERGE_IN_FLOAT = "Apply the change or merge the adapter in the float model, and convert the result"


def kept_share(before: Tensor, wanted: Tensor, after: Tensor) -> float:
    """Of a change to values that lie on a scheme's grid, which rounds a small one away."""
    change, kept = ((values.float() - before.float()).flatten() for values in (wanted, after))
    return (kept @ change / (change @ change)).nan_to_num(1).item()


class WeightSource(ABC):
    """Values that are not kept as a tensor, but can be read and written as a whole."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @abstractmethod
    def values(self) -> Tensor:
        """A new contiguous tensor."""

    def read(self) -> Tensor:
        """The values, for a user who is about to compute with them."""
        return self.values()

    @abstractmethod
    def write(self, values: Tensor, is_sum: bool = False) -> None:
        """Every view sees the new values. ``is_sum`` says that a change was added to the old."""

    @abstractmethod
    def stands_on(self, packed: Tensor) -> bool:
        """Whether its values come from these bytes."""

    def operand(self) -> Any:
        """What computes a product without unpacking, if anything can."""
        return self


class PackedSource(WeightSource):
    """``packed`` is the very tensor that the layers hold, so that a write reaches them all."""

    def __init__(self, packed: Tensor, spec: WeightSpec) -> None:
        self.packed, self.spec = packed, spec
        self.shape, self.dtype, self.layout = spec.shape, spec.dtype, spec.layout
        self.device = packed.device
        self._has_warned = False

    def values(self) -> Tensor:
        return self.spec.unpack(self.packed)

    def read(self) -> Tensor:
        if not (self._has_warned or torch.compiler.is_exporting()):  # which clones any parameter
            self._has_warned = True
            warnings.warn(
                f"{self.spec.subject} is packed, and is unpacked each time that it is read. That "
                "is slow. If it happens on each call, exclude the layer from convert",
                stacklevel=2,
            )
        return self.values()

    def stands_on(self, packed: Tensor) -> bool:
        return self.packed is packed

    def _repacked(self, values: Tensor) -> Tensor:
        return self.spec.config.repack(plain_weight(values, self.layout), self.packed)

    def write(self, values: Tensor, is_sum: bool = False) -> None:
        if values.is_meta or self.packed.is_meta:
            return
        if values.to(self.dtype).allclose(before := self.values(), rtol=_FLOAT_NOISE, atol=0):
            return  # packing again could round again
        packed = self._repacked(values)
        is_lost = kept_share(before, values, self.spec.unpack(packed)) < LEAST_KEPT
        if is_lost and not is_sum:
            # Fresh values, such as those that the weight was packed from, are up to half a step
            # from the old ones too. Only a change that is lost even when doubled is a small one.
            doubled = 2 * values.float() - before
            after = self.spec.unpack(self._repacked(doubled))
            is_lost = kept_share(before, doubled, after) < _LEAST_KEPT_OF_DOUBLE
        if is_lost:
            raise RuntimeError(
                f"{self.spec.subject} is packed, and rounding would undo this small change to it. "
                + MERGE_IN_FLOAT
            )
        overwrite(self.packed, packed)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.spec.config.multiply(x, self.packed, bias)

    def convolve(self, x: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        kernel_size, options = self.shape[2:], self.spec.config.scheme_options()
        x, *settings = conv_settings(x, kernel_size, *args, **kwargs)
        return ops.conv(x, self.packed, bias, kernel_size, *settings, *options)


class CastSource(WeightSource):
    """A weight in another float type. The copy is put off, since a product does not need it."""

    def __init__(self, original: WeightSource, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.device = original.shape, dtype, original.device
        self.original = original
        self.copy: Tensor | None = None
        _PUT_OFF.add(self)

    def values(self) -> Tensor:
        return self.original.values().to(self.dtype) if self.copy is None else self.copy.clone()

    def read(self) -> Tensor:
        return self.original.read().to(self.dtype) if self.copy is None else self.copy.clone()

    def write(self, values: Tensor, is_sum: bool = False) -> None:
        self.copy = values.detach().to(self.dtype).clone(memory_format=torch.contiguous_format)
        _PUT_OFF.discard(self)

    def stands_on(self, packed: Tensor) -> bool:
        return self.copy is None and self.original.stands_on(packed)

    def operand(self) -> Any:
        return self.original.operand() if self.copy is None else None


_PUT_OFF: WeakSet[CastSource] = WeakSet()


@torch.no_grad()
def overwrite(packed: Tensor, new: Tensor) -> None:
    """Keeps the same tensor, for the layers that share it."""
    for cast in list(_PUT_OFF):
        if cast.stands_on(packed):
            cast.write(cast.values())  # since a copy has to keep the old values
    is_writable = not (packed.is_inference() or vars(packed).pop(BORROWED, False))
    if is_writable and new.shape == packed.shape:
        packed.copy_(new)
    else:
        packed.data = new.clone()
    # So that a backward pass that needs the old weight fails, as it would for a float layer.
    torch.autograd.graph.increment_version(packed)


class StackedSource(WeightSource):
    """Several weights or biases, one below the other, as in torch's ``in_proj_weight``."""

    layout = "linear"

    def __init__(self, parts: list[Tensor]) -> None:
        first = parts[0]
        self.shape = (len(parts) * first.shape[0], *first.shape[1:])
        self.dtype, self.device, self._parts = first.dtype, first.device, parts

    def values(self) -> Tensor:
        parts = [p.source.values() if hasattr(p, "source") else p for p in self._parts]
        return torch.cat(parts).detach()

    def read(self) -> Tensor:
        parts = [p.source.read() if hasattr(p, "source") else p for p in self._parts]
        return torch.cat(parts).detach()

    def stands_on(self, packed: Tensor) -> bool:
        return any(getattr(part, "packed", None) is packed for part in self._parts)

    @torch.no_grad()
    def write(self, values: Tensor, is_sum: bool = False) -> None:
        for part, new in zip(self._parts, values.chunk(len(self._parts)), strict=True):
            if hasattr(part, "source"):
                part.source.write(new, is_sum)
            else:
                part.copy_(new)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        count = len(self._parts)
        biases = [None] * count if bias is None else bias.clone().chunk(count)
        results = [
            part.source.multiply(x, own) if hasattr(part, "source") else F.linear(x, part, own)
            for part, own in zip(self._parts, biases, strict=True)
        ]
        return torch.cat(results, -1)
