"""One direction of one recurrent layer, on linear layers of any scheme.

``ih`` takes all the inputs in one product. ``hh`` takes the hidden state at each step, and ``hr``
projects an LSTM's. States stay in float32 from step to step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .watching import runs_only_its_forward


def _apply(function: str, x: Tensor) -> Tensor:
    return torch.ops.fakelowp.apply_function(x, function)


def _wants_gradient(tensors: list[Tensor | None]) -> bool:
    """A trace or an export keeps the one operator, so that it takes any length."""
    if torch.jit.is_tracing() or not torch.is_grad_enabled():
        return False
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this form)
        if torch.compiler.is_exporting():
            return False
    wanted = False
    for tensor in tensors:
        if tensor is not None:
            wanted = wanted or tensor.requires_grad
    return wanted


class Recurrence(nn.Module):
    """``cell`` is ``"lstm"``, ``"gru"``, ``"rnn_tanh"`` or ``"rnn_relu"``."""

    def sweep(
        self: Any,
        x: Tensor,
        hidden: Tensor,
        memory: Tensor,
        batch_sizes: Tensor | None,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, and the last states. Only an LSTM's ``memory`` has any columns."""
        from_inputs = self.ih(x)
        y, hidden, memory = self._loop(from_inputs, hidden, memory, batch_sizes, reverse)
        return y.to(from_inputs.dtype), hidden.to(from_inputs.dtype), memory.to(from_inputs.dtype)

    def _loop(
        self: Any,
        from_inputs: Tensor,
        hidden: Tensor,
        memory: Tensor,
        batch_sizes: Tensor | None,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        if hasattr(self.hh, "packed"):  # TorchScript decides this one as it compiles
            projection: Tensor | None = None
            operands: list[Tensor | None] = [from_inputs, hidden, memory, self.hh.bias]
            is_served = not _wants_gradient(operands)
            if hasattr(self, "hr"):
                if hasattr(self.hr, "packed"):
                    projection = self.hr.packed
                    is_served = is_served and str(self.hr._scheme_options) == str(
                        self.hh._scheme_options
                    )
                else:
                    is_served = False
            if not torch.jit.is_scripting():
                is_served = is_served and self._is_unwatched()
            if is_served:
                return torch.ops.fakelowp.recurrence(
                    from_inputs,
                    self.hh.packed,
                    self.hh.bias,
                    self.cell,
                    hidden,
                    memory if self.cell == "lstm" else None,
                    projection,
                    batch_sizes,
                    reverse,
                    *self.hh._scheme_options,
                )
        return self._step_by_step(
            from_inputs.float(), hidden.float(), memory.float(), batch_sizes, reverse
        )

    def _is_unwatched(self) -> bool:
        """The operator would skip the hooks of the layers inside the loop."""
        return all(runs_only_its_forward(m) for name, m in self._modules.items() if name != "ih")

    def _step_by_step(
        self,
        from_inputs: Tensor,
        hidden: Tensor,
        memory: Tensor,
        batch_sizes: Tensor | None,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The operator's bits, from calls of the layers. This way has gradients."""
        if batch_sizes is None:
            steps = from_inputs.unbind(0)
        else:
            sizes: list[int] = batch_sizes.tolist()
            steps = from_inputs.split(sizes)
        outputs: list[Tensor] = []
        for count in range(len(steps)):
            step = steps[-1 - count if reverse else count]
            live = step.size(0)
            output, remembered = self._step(step, hidden[:live], memory[:live])
            outputs.append(output)
            hidden, memory = (
                torch.cat([output, hidden[live:]]),
                torch.cat([remembered, memory[live:]]),
            )
        if reverse:
            outputs.reverse()
        return torch.stack(outputs) if batch_sizes is None else torch.cat(outputs), hidden, memory

    def _step(
        self: Any, from_inputs: Tensor, hidden: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor]:
        # A converted layer takes float32 whatever its own type.
        from_hidden = self.hh(
            hidden if hasattr(self.hh, "_scheme_options") else hidden.to(self.hh.weight.dtype)
        ).float()
        if self.cell == "gru":
            ours, theirs = from_hidden.chunk(3, 1), from_inputs.chunk(3, 1)
            new = _apply("tanh", _apply("sigmoid", ours[0] + theirs[0]) * ours[2] + theirs[2])
            return _apply("sigmoid", ours[1] + theirs[1]) * (hidden - new) + new, memory
        if self.cell != "lstm":
            return _apply(self.cell[len("rnn_") :], from_hidden + from_inputs), memory
        admit, keep, new, show = (from_hidden + from_inputs).chunk(4, 1)
        memory = _apply("sigmoid", keep) * memory + _apply("sigmoid", admit) * _apply("tanh", new)
        output = _apply("sigmoid", show) * _apply("tanh", memory)
        if hasattr(self, "hr"):
            output = self.hr(
                output if hasattr(self.hr, "_scheme_options") else output.to(self.hr.weight.dtype)
            )
        return output.float(), memory


class Direction(Recurrence):
    """A child of our LSTM, GRU or RNN."""

    def __init__(self, cell: str, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self.cell = cell
        self._modules.update(layers)

    def forward(
        self, x: Tensor, hidden: Tensor, memory: Tensor, batch_sizes: Tensor | None, reverse: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.sweep(x, hidden, memory, batch_sizes, reverse)
