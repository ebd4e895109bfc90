"""What must hold for any model."""

import copy
import math
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.quantizers import auto

import torch_fakelowp as flp
from torch_fakelowp.analysis.distance import Distance
from torch_fakelowp.hf import QuantizationConfig

from .bits import compare_bits, save_for_another_cpu
from .generating import compare_generation
from .inputs import outputs_of
from .programs import ProgramReport, compare_programs
from .tiny_models import TinyModel


@dataclass
class Result:
    converted_share: float
    error: float
    remark: str = ""
    # Only after `optimize`: where each way of running first moves a bit, and what `summary` lists.
    moved_bits: dict[str, str | None] = field(default_factory=dict)
    inexact: list[str] = field(default_factory=list)
    program: ProgramReport | None = None
    generation: str = ""


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


def _error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:  # as when a model keeps the points above a threshold
        return math.inf
    distance = Distance()
    distance.add_outputs(actual, expected)
    return distance.relative_error


@torch.no_grad()
def _sensitivity(tiny: TinyModel, expected: Tensor) -> float:
    """How far noise of int8's size in the weights can move the float model.

    Some random models amplify any rounding, as when it sends a token to another expert.
    """
    errors = []
    for seed in range(8):
        noisy, generator = copy.deepcopy(tiny.model), torch.Generator().manual_seed(seed)
        for weight in (weight for weight in noisy.parameters() if weight.dim() > 1):
            weight *= 1 + 0.01 * torch.randn(weight.shape, generator=generator)
        errors.append(_error(outputs_of(noisy, tiny.inputs), expected))
    return max(errors)


def _convert(verb: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        converted = verb(model, *args, **kwargs)
    warned = any("weight bytes in float" in str(warning.message) for warning in caught)
    share = flp.summary(converted).converted_share or 0
    _require(share >= 0.5 or warned, f"only {share:.0%} is converted, and nothing says so")
    return converted


def _check_experts_are_converted(optimized: Any) -> None:
    left = flp.summary(optimized).other_weights
    names = [w.name for w in left if "expert" in w.owner.lower() and min(w.shape[-2:]) >= 32]
    _require(not names, f"experts are left in float: {names}")


def _check_own_file(tiny: TinyModel, converted: Any, expected: Tensor, folder: Path) -> None:
    flp.save(converted, folder / "file")
    with torch.device("meta"):
        architecture = type(tiny.model)(copy.deepcopy(tiny.model.config))
    loaded = flp.load(architecture, folder / "file")
    _require(torch.equal(outputs_of(loaded, tiny.inputs), expected), "load gives other bits")


def _survives_folder(tiny: TinyModel, model: Any, folder: Path) -> bool:
    model.save_pretrained(folder)
    loaded = type(tiny.model).from_pretrained(folder)
    return torch.equal(outputs_of(loaded, tiny.inputs), outputs_of(model, tiny.inputs))


def _check_folder(tiny: TinyModel, converted: Any, folder: Path) -> str:
    if not _survives_folder(tiny, converted, folder / "converted"):
        is_ours = _survives_folder(tiny, tiny.model, folder / "float")
        _require(not is_ours, "from_pretrained gives other bits")
        return "from_pretrained changes the float model too"
    with patch.dict(auto.AUTO_QUANTIZER_MAPPING), patch.dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        del auto.AUTO_QUANTIZER_MAPPING["torch_fakelowp"]
        del auto.AUTO_QUANTIZATION_CONFIG_MAPPING["torch_fakelowp"]
        try:
            type(tiny.model).from_pretrained(folder / "converted", ignore_mismatched_sizes=True)
        except ValueError as error:
            _require("import torch_fakelowp.hf" in str(error), f"the error is: {error}")
            return ""
    raise AssertionError("the folder loads without the plug-in")


def _check_optimizing_while_loading(tiny: TinyModel, folder: Path) -> None:
    tiny.model.save_pretrained(folder)
    load = type(tiny.model).from_pretrained
    expected = outputs_of(flp.optimize(load(folder)), tiny.inputs)
    actual = outputs_of(load(folder, quantization_config=QuantizationConfig(bits=8)), tiny.inputs)
    _require(torch.equal(actual, expected), "optimizing while loading gives other bits")


def check(tiny: TinyModel, verb: Callable[..., Any], for_another_cpu: Path) -> Result:
    """Raises if the model is converted wrongly, or does not come back with the same bits."""
    model, inputs = tiny.model, tiny.inputs
    if not flp.summary(model).layers:
        return Result(0, 0, "no linear layer")
    expected = outputs_of(model, inputs)
    # Packed float32 differs only in the order of its sums, so it shows any fault in the wiring.
    kinds = "all" if verb is flp.optimize else ["linear"]
    packed = _convert(flp.convert, model, flp.FloatConfig(), kinds=kinds)
    error = _error(outputs_of(packed, inputs), expected)
    _require(error < 1e-3, f"packed float32 has an error of {error:.2%}")

    converted = _convert(verb, model)
    if verb is flp.optimize:
        _check_experts_are_converted(converted)
    actual, restored = outputs_of(converted, inputs), flp.to_float(converted)
    _require(restored.state_dict().keys() == model.state_dict().keys(), "to_float has other keys")
    error = _error(actual, expected)
    is_close = error < 0.1 or error <= 3 * _sensitivity(tiny, expected)
    _require(is_close, f"int8 has an error of {error:.2%}")
    if error < math.inf:
        _require(flp.compare(model, converted, **inputs).layers, "compare has no layers")

    result = Result(flp.summary(converted).converted_share or 0, error)
    if verb is flp.optimize:  # before saving a folder changes the config
        save_for_another_cpu(tiny, converted, for_another_cpu)
        result.moved_bits = compare_bits(tiny, converted)
        result.inexact = flp.summary(converted).inexact
        result.program = compare_programs(tiny, converted)
        result.generation = compare_generation(tiny, converted)

    with tempfile.TemporaryDirectory() as folder:
        _check_own_file(tiny, converted, actual, Path(folder))
        remark = _check_folder(tiny, converted, Path(folder))
        if verb is flp.optimize and not remark:
            _check_optimizing_while_loading(tiny, Path(folder) / "original")
    if error == math.inf:
        remark = "any noise changes the output's length"
    result.remark = remark
    return result
