"""Measures what conversion did to a model."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..conversion.finding import FoundLayer, Survey
from ..layers.packed import PackedModule
from .batches import Batch
from .distance import Distance
from .lockstep import Lockstep
from .observing import first_input, observable_copy
from .report import LayerReport, Report

HALF_MAX = 65504


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.inf


class _LayerMeter:
    def __init__(self, found: FoundLayer, layer: PackedModule, positions: Iterator[int]) -> None:
        self.name, self.layer, self._kind = found.name, layer, found.kind
        self._positions = positions
        self._position: int | None = None
        self._own, self._accumulated = Distance(), Distance()
        self._channel_peaks = torch.zeros(layer.in_features)
        self._largest = 0.0
        self._calls = self._met = self._outputs = self._infinities = 0
        self._saturated: int | None = None

    def measure(self, x: Tensor, expected: Tensor, accumulated: Tensor | None) -> None:
        if self._position is None:
            self._position = next(self._positions)
        self._calls += 1
        expected = self.layer.epilogue.apply(expected)
        y = self.layer.forward(x)
        self._own.add(y, expected)
        if accumulated is not None and accumulated.shape == expected.shape:
            self._accumulated.add(accumulated, expected)
            self._met += 1
        if x.numel() == 0 or y.numel() == 0:
            return
        rows = self._kind.input_rows(self.layer, x)
        peaks = rows.abs().amax(0)
        self._channel_peaks = self._channel_peaks.maximum(peaks)
        self._largest = max(self._largest, peaks.max().item(), expected.abs().max().item())
        self._outputs += y.numel()
        self._infinities += int(y.isinf().sum())
        if (saturated := self.layer.config.count_saturated(rows, self.layer.packed)) is not None:
            self._saturated = (self._saturated or 0) + saturated

    def report(self) -> LayerReport:
        known = partial(
            LayerReport, self.name, self.layer.config.label(), self._calls, self._position
        )
        if not self._outputs:
            return known()
        peaks, is_fp16 = self._channel_peaks, self.layer.config.has_fp16_range
        live = peaks[peaks != 0]  # a ReLU can switch off most channels
        return known(
            relative_error=self._own.relative_error,
            accumulated_error=self._accumulated.relative_error if self._met else None,
            outlier_ratio=(live.max() / live.median()).item() if len(live) else None,
            headroom=_ratio(HALF_MAX, self._largest) if is_fp16 else None,
            infinities=self._infinities if is_fp16 else None,
            saturated=None if self._saturated is None else self._saturated / self._outputs,
        )


class _Comparison:
    """Hooks copies of both models, which share their weights."""

    def __init__(self, reference: nn.Module, converted: nn.Module) -> None:
        self._reference, self._converted = observable_copy(reference), observable_copy(converted)
        self._meters: list[_LayerMeter] = []
        self._output = Distance()
        originals = {found.name: found.layer for found in Survey(self._reference).layers}
        positions = count()
        for found in Survey(self._converted).layers:
            if not found.packed:
                continue
            if found.name not in originals:
                raise ValueError(f"reference has no linear layer {found.name!r}, but converted has")
            meter = _LayerMeter(found, found.packed, positions)
            self._meters.append(meter)
            # Ahead of the user's hooks, which may change the output.
            found.layer.register_forward_hook(partial(self._offer, meter), prepend=True)
            hook = partial(self._measure, meter)
            originals[found.name].register_forward_hook(hook, prepend=True, with_kwargs=True)
        if not self._meters:
            raise ValueError(
                "converted has no converted layer; the order is (reference, converted)"
            )

    def _offer(self, meter: _LayerMeter, _layer: nn.Module, _args: Any, y: Tensor) -> None:
        self._lockstep.offer(meter.name, y)

    def _measure(
        self, meter: _LayerMeter, _layer: nn.Module, args: Any, kwargs: Any, y: Tensor
    ) -> None:
        meter.measure(first_input(args, kwargs), y, self._lockstep.take(meter.name))

    def add(self, batch: Batch) -> None:
        self._lockstep = Lockstep(partial(batch.run, self._converted))
        try:
            expected = batch.run(self._reference)
        finally:
            self._lockstep.finish()
        self._output.add_outputs(self._lockstep.result.result(), expected)

    def report(self) -> Report:
        layers = [meter.report() for meter in self._meters]
        layers.sort(key=lambda layer: (not layer.calls, -layer.relative_error))
        return Report(self._output.relative_error, self._output.cosine, layers)


@torch.no_grad()
def compare_on_batches(reference: nn.Module, converted: nn.Module, batches: list[Batch]) -> Report:
    comparison = _Comparison(reference, converted)
    for batch in batches:
        comparison.add(batch)
    return comparison.report()


def compare(reference: nn.Module, converted: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Runs both models on the arguments, in eval mode, and reports the errors.

    Neither model is changed, and only a few layers' activations are held at once.
    """
    return compare_on_batches(reference, converted, [Batch(args, kwargs)])
