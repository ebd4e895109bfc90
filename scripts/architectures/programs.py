"""Compares an optimized model's programs with its plain runs, at many sizes."""

import copy
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_fakelowp.program.calls import as_python
from torch_fakelowp.program.runner import runner_of

from .bits import Inputs, in_a_batch, padded, step_inputs
from .tiny_models import TinyModel

MOST_PYTHON_CALLS = 150
_WARM_CALL = 10
_TEXT = ("input_ids", "attention_mask", "decoder_input_ids")


@dataclass
class ProgramReport:
    """``why_python`` and ``python_calls`` are of the tenth call. The others count further calls."""

    why_python: str | None
    python_calls: int
    compared: int = 0
    has_quantized_cache: bool = False

    def is_one_program(self) -> bool:
        return self.why_python is None and self.python_calls < MOST_PYTHON_CALLS


def _tensors_in(x: Any) -> list[Tensor]:
    """Those in a cache too."""
    if isinstance(x, Tensor):
        return [x]
    if isinstance(x, (dict, list, tuple)):
        return [t for item in (x.values() if isinstance(x, dict) else x) for t in _tensors_in(item)]
    return _tensors_in(dict(sorted(vars(x).items()))) if "cache" in type(x).__module__ else []


def _why_python(model: Any) -> str | None:
    return runner_of(model).calls.why_python  # type: ignore[union-attr]


def _call(model: Any, inputs: dict[str, Any]) -> Any:
    torch.manual_seed(0)  # some models draw random numbers even in eval mode
    return model(**inputs)


def _count_python_calls(model: Any, inputs: Inputs) -> int:
    events: list[str] = []
    sys.setprofile(lambda _frame, event, _: events.append(event))
    try:
        model(**inputs)
    finally:
        sys.setprofile(None)
    return events.count("call")


def _other_sizes(tiny: TinyModel) -> Iterator[Inputs]:
    batch = in_a_batch(tiny.inputs)
    yield from (batch, {name: x[:2] for name, x in batch.items()})
    for length in (5, 21, 1) if batch.keys() & _TEXT else ():
        text = {name: batch[name].repeat(1, 3)[:, :length] for name in batch.keys() & _TEXT}
        yield from (batch | text, tiny.inputs | {name: x[:1] for name, x in text.items()})
    if "attention_mask" in batch:
        with_padding = padded(tiny.model, tiny.inputs, on_the_left=False)
        yield from (with_padding, {name: x[1:] for name, x in with_padding.items()})


def _compare(model: Any, inputs: dict[str, Any], report: ProgramReport) -> Any:
    """Calls it until a program runs. Returns the outputs, or ``None`` if it cannot take these."""
    expected = None
    with suppress(Exception), as_python():
        expected = _call(model, copy.deepcopy(inputs))
    for _ in range(0 if expected is None else 1 if report.why_python else _WARM_CALL):
        actual = _call(model, copy.deepcopy(inputs))
        for a, b in zip(_tensors_in(actual), _tensors_in(expected), strict=True):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        if _why_python(model) is None:
            report.compared += 1
            break
    return expected


@torch.no_grad()
def compare_programs(tiny: TinyModel, optimized: Any) -> ProgramReport:
    """Raises if a bit differs."""
    model = copy.deepcopy(optimized)  # which has no programs yet
    for _ in range(_WARM_CALL - 1):
        _call(model, copy.deepcopy(tiny.inputs))
    python_calls = _count_python_calls(model, copy.deepcopy(tiny.inputs))
    report = ProgramReport(_why_python(model), python_calls)
    for inputs in (tiny.inputs, *_other_sizes(tiny)):
        _compare(model, inputs, report)
    outputs = None
    for step in step_inputs(model, tiny.inputs) if tiny.inputs.keys() & _TEXT else ():
        with suppress(StopIteration, AttributeError):  # it has no cache
            outputs = _compare(model, step(outputs), report)
    report.has_quantized_cache = any(x.dtype == torch.uint8 for x in _tensors_in(outputs))
    return report
