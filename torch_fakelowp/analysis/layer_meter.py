"""Measures one converted layer, or one product of attention, against its float form."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..conversion.calibration.observing import first_input
from ..conversion.finding import FoundLayer
from ..layers.nested import dense
from .distance import Distance, float_tensors
from .partial_sums import PartialSums
from .report import LayerReport

HALF_MAX = 65504


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf


def _main_tensor(output: Any) -> Tensor:
    return next(float_tensors(output), torch.empty(0))


class Meter:
    """A subclass says what its module's inputs and overflows are."""

    def __init__(self, name: str, layer: Any, positions: Iterator[int]) -> None:
        self.name, self.layer = name, layer
        self._positions = positions
        self._position: int | None = None
        self._own, self._accumulated = Distance(), Distance()
        self._channel_peaks = torch.zeros(())
        self._largest = 0.0
        self._calls = self._met = self._outputs = self._infinities = 0
        self._saturated: int | None = None

    def _run(self, args: Any, kwargs: Any) -> Tensor:
        if (order := self.layer.config.fp16_sums()) is None:
            return _main_tensor(self.layer.forward(*args, **kwargs))
        with PartialSums(order, self._largest) as sums:
            y = self.layer.forward(*args, **kwargs)
        self._largest = sums.largest
        return _main_tensor(y)

    def measure(self, args: Any, kwargs: Any, expected: Any, accumulated: Any) -> None:
        """The outputs are tensors, unless the layer's class has a ``forward`` of its own."""
        if self._position is None:
            self._position = next(self._positions)
        self._calls += 1
        expected = self._as_ours(_main_tensor(expected))
        if expected.numel():
            self._largest = max(self._largest, expected.abs().max().item())
        y = self._run(args, kwargs)
        self._own.add(y, expected)
        if accumulated is not None and _main_tensor(accumulated).shape == expected.shape:
            self._accumulated.add(_main_tensor(accumulated), expected)
            self._met += 1
        self._outputs += y.numel()
        if y.numel():
            self._inspect(args, kwargs, y)

    def _as_ours(self, expected: Tensor) -> Tensor:
        return expected

    def _inspect(self, args: Any, kwargs: Any, y: Tensor) -> None:
        raise NotImplementedError

    def report(self) -> LayerReport:
        known = partial(
            LayerReport, self.name, self.layer.config.label(), self._calls, self._position
        )
        if not self._outputs:
            return known()
        peaks, is_fp16 = self._channel_peaks, self.layer.config.has_fp16_range
        live = peaks.flatten()[peaks.flatten() != 0]  # a ReLU can switch off most channels
        return known(
            relative_error=self._own.relative_error,
            accumulated_error=self._accumulated.relative_error if self._met else None,
            outlier_ratio=(live.max() / live.median()).item() if len(live) else None,
            headroom=_ratio(HALF_MAX, self._largest) if is_fp16 else None,
            infinities=self._infinities if is_fp16 else None,
            saturated=None if self._saturated is None else self._saturated / self._outputs,
        )


class LayerMeter(Meter):
    def __init__(self, found: FoundLayer, positions: Iterator[int]) -> None:
        super().__init__(found.name, found.packed, positions)
        self._kind = found.kind

    def _as_ours(self, expected: Tensor) -> Tensor:
        return self.layer.epilogue.apply(expected)

    def _inspect(self, args: Any, kwargs: Any, y: Tensor) -> None:
        self._infinities += int(y.isinf().sum())
        x = first_input(args, kwargs)
        rows = self._kind.input_rows(self.layer, dense(x)) if isinstance(x, Tensor) else None
        if rows is None or rows.numel() == 0:
            return
        peaks = rows.abs().amax(0)
        self._channel_peaks = self._channel_peaks.maximum(peaks)
        self._largest = max(self._largest, peaks.max().item())
        if (exact := self.layer.config.without_saturation()) is not None:
            unsaturated = copy.copy(self.layer)
            unsaturated.config = exact
            changed = dense(y) - dense(_main_tensor(unsaturated.forward(*args, **kwargs)))
            self._saturated = (self._saturated or 0) + int(changed.nan_to_num().count_nonzero())


class ProductMeter(Meter):
    def _inspect(self, args: Any, kwargs: Any, y: Tensor) -> None:
        self._largest = max([self._largest, *(t.abs().max().item() for t in args if t.numel())])
        # Clamping turns an infinite result into the largest finite one.
        limit = HALF_MAX if getattr(self.layer.config, "clamp", False) else math.inf
        self._infinities += y.numel() - int((y.abs() < limit).sum())
