"""What a recurrent layer does around a scheme's linear layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .common import Floats, as_float32, quiet
from .functions import apply_function

Linear = Callable[[Floats], Any]
_sigmoid = partial(apply_function, function="sigmoid")
_tanh = partial(apply_function, function="tanh")


def _step(
    cell: str, from_inputs: Floats, from_hidden: Floats, hidden: Floats, memory: Floats
) -> tuple[Floats, Floats]:
    if cell == "lstm":
        admit, keep, new, show = np.split(from_hidden + from_inputs, 4, 1)
        memory = _sigmoid(keep) * memory + _sigmoid(admit) * _tanh(new)
        return _sigmoid(show) * _tanh(memory), memory
    if cell == "gru":
        reset, update, _ = np.split(from_hidden + from_inputs, 3, 1)
        new = _tanh(
            _sigmoid(reset) * np.split(from_hidden, 3, 1)[2] + np.split(from_inputs, 3, 1)[2]
        )
        return _sigmoid(update) * (hidden - new) + new, memory
    return apply_function(from_hidden + from_inputs, cell.removeprefix("rnn_")), memory


@quiet
def recurrence(
    steps: list[Any],
    linear: Linear,
    cell: str,
    hidden: Any,
    memory: Any = None,
    projection: Linear | None = None,
    reverse: bool = False,
) -> tuple[list[Floats], Floats, Floats]:
    """Gives each step's output, and the last states.

    A step holds the inputs' share of the gates, for the first sequences: those that last so long.
    """
    hidden = as_float32(hidden)
    memory = as_float32(np.zeros((len(hidden), 0)) if memory is None else memory)
    outputs: list[Floats] = []
    for step in steps[::-1] if reverse else steps:
        live = slice(len(step))
        from_hidden = as_float32(linear(hidden[live]))
        output, memory[live] = _step(
            cell, as_float32(step), from_hidden, hidden[live], memory[live]
        )
        hidden[live] = output if projection is None else projection(output)
        outputs.append(hidden[live].copy())
    return outputs[::-1] if reverse else outputs, hidden, memory
