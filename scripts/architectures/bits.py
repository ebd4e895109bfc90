"""Runs an optimized model in every way that must not change a bit.

In a tiny model, int8 often rounds a last bit away. So what reaches each packed layer is compared
too. Models arrange their batches in many ways, so values are compared as sets of rows.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fakelowp as flp
from torch_fakelowp.analysis.distance import float_tensors
from torch_fakelowp.layers.packed import PackedModule
from torch_fakelowp.program.calls import as_python

from .tiny_models import TinyModel

# With these, ATen, MKL, oneDNN and our library all run their plainest code.
PLAINEST = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "MKL_CBWR": "COMPATIBLE",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "FAKELOWP_ISA": "portable",
}
OUTPUT = "the output"
_PADDING = 13
_CACHES = ("cache", "past_key_values", "cache_params", "state")

Inputs = dict[str, Tensor]
Run = Callable[[Any], list[Tensor]]  # calls a model, and gives its first output for each call
Rows = dict[str, set[int]]  # the hashes of the rows that reached each layer, and of the output's


def _as_rows(x: Tensor) -> Tensor:
    return torch.atleast_2d(x.detach().float()).flatten(0, -2).nan_to_num(0, 0, 0)


def _hashes(rows: Tensor) -> list[int]:
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(2**62, rows.shape[1:], generator=generator) * 2 + 1
    return (rows.contiguous().view(torch.int32).long() * factors).sum(1).tolist()


def _watch(model: Any, run: Run, names: list[str], note: Callable[[str, Tensor], Any]) -> None:
    """Notes the rows that reach these layers, and those of the output."""

    def hook(name: str, layer: nn.Module, args: Any) -> None:
        if args and args[0].is_floating_point() and args[0].numel() > 0:
            note(name, _as_rows(args[0].movedim(1, -1) if hasattr(layer, "stride") else args[0]))

    with ExitStack() as hooks, as_python():
        for name in names:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(hook, name)))
        for y in run(model):
            note(OUTPUT, _as_rows(y))


def rows_of(model: nn.Module, run: Run) -> Rows:
    rows: Rows = {}
    names = [n for n, layer in model.named_modules() if isinstance(layer, PackedModule)]
    _watch(model, run, names, lambda name, x: rows.setdefault(name, set()).update(_hashes(x)))
    return rows


def _places_that_differ(part: Rows, whole: Rows) -> Iterator[str]:
    """A row of zeros is a convolution's padding, which only some ways of running pass in."""
    return (name for name in part if not part[name] - {0} <= whole.get(name, set()))


def _first_to_differ(part: Rows, whole: Rows) -> str | None:
    return next(_places_that_differ(part, whole), None)


def _call(model: Any, inputs: Inputs, **options: Any) -> tuple[Tensor, Any]:
    torch.manual_seed(0)  # some models draw random numbers even in eval mode
    outputs = model(**copy.deepcopy(inputs), **options)
    return next(y for y in float_tensors(outputs) if y.dim() > 0), outputs


def once(inputs: Inputs) -> Run:
    return lambda model: [_call(model, inputs)[0]]


def in_a_batch(inputs: Inputs) -> Inputs:
    def neighbour(name: str, x: Tensor, shift: int) -> Tensor:
        if name.endswith("_mask"):
            return x
        return x.roll(shift, -1) * 1.5 if x.is_floating_point() else x + shift

    return {n: torch.cat([neighbour(n, x, 1), x, neighbour(n, x, 2)]) for n, x in inputs.items()}


def padded(model: Any, inputs: Inputs, on_the_left: bool) -> Inputs:
    """The neighbours in the batch are as long as the padded sequence."""
    batch, sides = in_a_batch(inputs), (_PADDING, 0) if on_the_left else (0, _PADDING)
    mask = batch["attention_mask"] = F.pad(batch["attention_mask"], sides, value=1)
    batch["input_ids"] = F.pad(batch["input_ids"], sides, value=7)
    mask[1] = F.pad(inputs["attention_mask"][0], sides)
    if on_the_left:  # as `generate` does
        if "position_ids" not in inspect.signature(model.forward).parameters:
            raise ValueError("the model cannot be told where a sequence starts")
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return batch


def step_inputs(model: Any, inputs: Inputs) -> Iterator[Callable[[Any], dict[str, Any]]]:
    """All but the last three tokens at once, and those with the cache of the outputs before."""
    name = "decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"
    length, parameters = inputs[name].size(1), inspect.signature(model.forward).parameters

    def step(start: int, end: int, outputs: Any) -> dict[str, Any]:
        given = inputs | {name: inputs[name][:, start:end], "use_cache": True}
        if name == "input_ids":
            del given["attention_mask"]  # which hides nothing
        if start == 0:
            return given
        key = next(key for key in _CACHES if outputs.get(key) is not None)
        return given | {"cache" if "cache" in parameters else key: outputs[key]}

    yield partial(step, 0, length - 3)
    yield from (partial(step, i, i + 1) for i in range(length - 3, length))


def _step_by_step(inputs: Inputs) -> Run:
    def run(model: Any) -> list[Tensor]:
        outputs, results = None, []
        for step in step_inputs(model, inputs):
            y, outputs = _call(model, step(outputs))
            results.append(y)
        return results

    return run


def _float_model_agrees(model: Any, part: Run, whole: Run, place: str = OUTPUT) -> bool:
    """Whether each row that the one run has there is among the other's, but for rounding."""

    def rows(run: Run) -> Tensor:
        seen: dict[str, list[Tensor]] = defaultdict(list)
        _watch(model, run, [place] * (place != OUTPUT), lambda name, x: seen[name].append(x))
        return torch.cat(seen[place]).double()

    some = rows(part)
    some = some[:: len(some) // 256 + 1]
    return bool((torch.cdist(some, rows(whole)).amin(1) <= 1e-5 * some.norm(dim=1)).all())


def _ignores_it_in_float(tiny: TinyModel, part: Run, whole: Run, place: str) -> bool:
    """A pooler reads the first position even if that is padding, and so does not."""
    with suppress(AttributeError, RuntimeError):  # the float model has no such layer to watch
        return _float_model_agrees(tiny.model, part, whole, place)
    return True


def _arrangements(tiny: TinyModel) -> Iterator[tuple[str, Run, Run]]:
    """Those that the float model can run, and that give it the same answer."""
    alone, inputs = once(tiny.inputs), tiny.inputs
    makers: dict[str, Callable[[], tuple[Run, Run]]] = {
        "batch": lambda: (alone, once(in_a_batch(inputs))),
        "right padding": lambda: (alone, once(padded(tiny.model, inputs, False))),
        "left padding": lambda: (alone, once(padded(tiny.model, inputs, True))),
        "cache": lambda: (_step_by_step(inputs), alone),
    }
    for name, make in makers.items():
        runs = None
        with suppress(Exception):
            runs = make() if _float_model_agrees(tiny.model, *make()) else None
        if runs:
            yield name, *runs


def _with_gradients(run: Run) -> Run:
    return torch.enable_grad()(run)


def _in_half_precision(tiny: TinyModel, optimized: Any) -> str | None:
    run = once({n: x.bfloat16() if x.is_floating_point() else x for n, x in tiny.inputs.items()})
    _with_gradients(run)(copy.deepcopy(tiny.model).bfloat16())
    half = copy.deepcopy(optimized).bfloat16()
    return _first_to_differ(rows_of(half, run), rows_of(half, _with_gradients(run)))


@torch.no_grad()
def compare_bits(tiny: TinyModel, optimized: Any) -> dict[str, str | None]:
    """For each change that applies to the model, where it first moves a bit, if it does."""
    alone, fastest = once(tiny.inputs), flp.isa()
    expected = rows_of(optimized, alone)

    def place_of_change(run: Run = alone) -> str | None:
        return _first_to_differ(rows_of(optimized, run), expected)

    found = {"gradients": place_of_change(_with_gradients(alone))}
    for name, part, whole in _arrangements(tiny):
        places = _places_that_differ(rows_of(optimized, part), rows_of(optimized, whole))
        found[name] = next((p for p in places if _ignores_it_in_float(tiny, part, whole, p)), None)
    with suppress(RuntimeError):  # some models cannot run in it
        found["bfloat16"] = _in_half_precision(tiny, optimized)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        found["threads"] = place_of_change()
        torch.set_num_threads(threads)
        for isa in flp.available_isas()[1:-1]:  # `on_the_plainest_cpu` has the first
            torch.ops.fakelowp._use_isa(isa)
            found[isa] = place_of_change()
    finally:
        torch.set_num_threads(threads)
        torch.ops.fakelowp._use_isa(fastest)
    return found


@torch.no_grad()
def save_for_another_cpu(tiny: TinyModel, optimized: Any, path: Path) -> None:
    """Only what a checkpoint has, so that the other process builds all the rest for itself."""
    model, rows = tiny.model, rows_of(optimized, once(tiny.inputs))
    torch.save((type(model), model.config, model.state_dict(), tiny.inputs, rows), path)


@torch.no_grad()
def on_the_plainest_cpu(path: Path) -> str | None:
    """For a process that has `PLAINEST` in its environment."""
    assert torch.backends.cpu.get_cpu_capability() == "DEFAULT"
    model_type, config, state, inputs, expected = torch.load(path, weights_only=False)
    torch.manual_seed(0)
    model = model_type(config).eval()
    model.load_state_dict(state)
    return _first_to_differ(rows_of(flp.optimize(model, inplace=True), once(inputs)), expected)
