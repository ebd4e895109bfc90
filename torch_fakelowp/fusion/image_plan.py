"""Turns the proven steps of a convolutional block into fewer, with channels last between them.

A convolution takes over the steps that follow it directly, for as long as nothing else reads their
input: a batch norm, then an addition, then a function.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..conversion.kinds.conv import CONVOLUTIONS
from ..exactness.forward import is_fused
from ..layers.activations import function_of
from ..layers.stand_ins import StandIn, original_type
from ..native.library import ops
from .dataflow import Slot, Step
from .image_steps import NO_NORM, Chain, MaxPool, has_channels_last

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_RELUS = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
_SUMS = (torch.add, Tensor.add, Tensor.add_)
_PERMUTING = ("permute", "transpose")
# Whether these give a view or a copy depends on the layout.
_VIEWING = ("contiguous", "flatten", "reshape", "Flatten")


def _slots_in(value: Any) -> Iterator[int]:
    if isinstance(value, Slot):
        yield value.index
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _slots_in(item)


def _reads(step: Step) -> list[int]:
    return list(_slots_in([step.args, list(step.kwargs.values())]))


def _with_exact_norm(step: Step) -> Step:
    """Turns a batch norm with stored statistics into a call of our operator."""
    call: Any = step.call
    is_norm = isinstance(call, nn.Module) and original_type(call) in _NORMS
    if is_norm and (is_fused(call) or isinstance(call, StandIn)) and len(step.args) == 1:
        operands = call.running_mean, call.running_var, call.weight, call.bias, call.eps
    elif call is F.batch_norm and not step.kwargs["training"]:
        operands = *step.args[1:], *(step.kwargs[name] for name in ("weight", "bias", "eps"))
    else:
        return step
    return (
        step if operands[0] is None else Step(ops.batch_norm.default, (step.args[0], *operands), {})
    )


def _function_of(step: Step) -> str | None:
    return "relu" if step.call in _RELUS else function_of(step.call)


class _Fuser:
    def __init__(self, steps: list[Step]) -> None:
        self._reads = Counter(index for step in steps for index in _reads(step))
        self.steps: dict[int, Step] = {}  # those that are left, by the slots of their results
        for slot, step in enumerate(map(_with_exact_norm, steps), 1):
            if Chain.takes(step.call) and len(step.args) == 1:
                step = Step(Chain(step.call), step.args, {})
            elif MaxPool.takes(step.call) and len(step.args) == 1:
                step = Step(MaxPool(step.call), step.args, {})
            elif self._is_private(slot - 1) and (longer := self._extended(slot - 1, step)):
                del self.steps[slot - 1]
                step = longer
            self.steps[slot] = step

    def _is_private(self, slot: int) -> bool:
        """Whether just one step sees this memory. A chain's result is never a view."""
        return (
            self._reads[slot] == 1
            and slot in self.steps
            and isinstance(self.steps[slot].call, Chain)
        )

    def _extended(self, slot: int, step: Step) -> Step | None:
        """The chain of that slot, if it can take this step over."""
        last, own = self.steps[slot], Slot(slot)
        chain: Any = last.call
        if chain.function or slot not in _reads(step):
            return None
        if function := _function_of(step):
            return replace(last, call=replace(chain, function=function))
        if len(last.args) > 1:  # it has its addend
            return None
        if step.call is ops.batch_norm.default and _reads(step) == [slot] and chain.norm is NO_NORM:
            return replace(last, call=replace(chain, norm=step.args[1:]))
        if step.call not in _SUMS or step.kwargs or [*map(type, step.args)] != [Slot, Slot]:
            return None
        first, second = step.args
        if step.call is Tensor.add_ and not self._is_private(first.index):
            return None  # something else may see what it writes
        return replace(last, args=(*last.args, second if first == own else first))


def _filled(value: Any, values: dict[int, Tensor]) -> Any:
    if isinstance(value, Slot):
        return values[value.index]
    if isinstance(value, (list, tuple)):
        return type(value)([_filled(item, values) for item in value])
    return value


def _is_one_of(names: tuple[str, ...], step: Step) -> bool:
    return getattr(step.call, "__name__", type(step.call).__name__).strip("_") in names


def _chains_behind(slots: set[int], steps: dict[int, Step]) -> set[int]:
    """Those whose layout can show in these slots. Any other step hands a layout on."""
    chains = set()
    for slot, step in reversed(steps.items()):
        if slot in slots and isinstance(step.call, Chain):
            chains.add(slot)
        elif slot in slots:
            slots = slots.union(_reads(step))
    return chains


class ImagePlan:
    """Channels come last only where no code can tell. Elsewhere the layout is the input's."""

    def __init__(self, steps: list[Step]) -> None:
        fused = _Fuser(steps).steps
        last_readers = {index: slot for slot, step in fused.items() for index in _reads(step)}
        # Each with its slot, and the slots that no later step reads.
        self._steps = [
            (slot, step, [index for index in set(_reads(step)) if last_readers[index] == slot])
            for slot, step in fused.items()
        ]
        self._result = len(steps)
        seen = {slot for slot, s in fused.items() if s.is_opaque or _is_one_of(_VIEWING, s)}
        if isinstance(fused[self._result].call, Chain):
            seen.add(self._result)
        self._exposed = tuple(_chains_behind(seen, fused))
        # Such code chooses its own layouts, so each chain follows its input, as a layer would.
        self._permutes = any(_is_one_of(_PERMUTING, step) for step in steps)
        behind_result = _chains_behind({self._result}, fused)
        self._restores_layout = not self._permutes and not behind_result.issubset(self._exposed)
        layers = (step.call for step in steps if isinstance(step.call, CONVOLUTIONS))
        self._unbatched_dimensions = next((len(layer.kernel_size) + 1 for layer in layers), None)

    def takes(self, x: Tensor) -> bool:
        """The proof is for batches."""
        return x.dim() != self._unbatched_dimensions

    def __call__(self, x: Tensor) -> Tensor:
        keeps_layout = has_channels_last(x)
        values = {0: x}
        for slot, step, finished in self._steps:
            args = _filled(step.args, values)
            kwargs = {name: _filled(value, values) for name, value in step.kwargs.items()}
            if self._permutes and isinstance(step.call, Chain):
                kwargs["channels_last"] = has_channels_last(args[0])
            elif slot in self._exposed:
                kwargs["channels_last"] = keeps_layout
            for index in finished:
                del values[index]
            values[slot] = step.call(*args, **kwargs)
        result = values[self._result]
        return result.contiguous() if self._restores_layout and not keeps_layout else result
