"""torch's recurrent modules and their cells, made to call layers where they held parameters.

The weight ``weight_hh_l0_reverse`` is that of the layer ``l0_reverse.hh``, and a cell's
``weight_hh`` that of ``hh``. torch's names still serve for reading, assigning and loading.
"""

# TorchScript needs `forward` declared as torch declares it: in each class, for each type of input.
# mypy: disable-error-code="no-redef, override, empty-body, no-untyped-def, assignment"
# ruff: noqa: F811

import re
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._jit_internal import _overload_method
from torch.nn.utils.rnn import PackedSequence

from .recurrence import Recurrence

_PARAMETER = re.compile(r"(weight|bias)_(ih|hh|hr)(?:_(l\d+(?:_reverse)?))?")


def place_of(name: str) -> tuple[str, str] | None:
    """The layer that holds torch's parameter of this name, and its name there."""
    if match := _PARAMETER.fullmatch(name):
        part, layer, direction = match.groups()
        return f"{direction}.{layer}" if direction else layer, part
    return None


def _checked_state(name: str, state: Tensor | None, shape: list[int], like: Tensor) -> Tensor:
    """Zeros, if none is given."""
    if state is None:
        return like.new_zeros(shape)
    if list(state.shape) != shape:
        raise RuntimeError(f"the {name} state has shape {list(state.shape)}, expected {shape}")
    return state


def _both_states(states: tuple[Tensor, Tensor] | None) -> tuple[Tensor | None, Tensor | None]:
    if states is None:
        return None, None
    if len(states) != 2:
        raise ValueError("an LSTM takes its states as a pair, (hidden, cell)")
    return states[0], states[1]


def _check_width(x: Tensor, input_size: int) -> None:
    if x.size(-1) != input_size:
        raise RuntimeError(f"the input has {x.size(-1)} features, but input_size is {input_size}")


class RecurrentHost(nn.Module):
    _original_type: ClassVar[type[nn.Module]]

    def _place_of(self, name: str) -> tuple[str, str] | None:
        """It still has the parameters itself while it lends them to trainable layers."""
        place = place_of(name)
        return None if place is None or name in self._parameters else place

    def __getattr__(self, name: str) -> Any:
        if place := self._place_of(name):
            return getattr(self.get_submodule(place[0]), place[1])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if place := self._place_of(name):
            return setattr(self.get_submodule(place[0]), place[1], value)
        super().__setattr__(name, value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            if place := self._place_of(key.removeprefix(prefix)):
                state_dict[prefix + ".".join(place)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def reset_parameters(self: Any) -> None:
        bound = self.hidden_size**-0.5
        for layer in (m for m in self.modules() if isinstance(m, nn.Linear)):
            for values in (layer.weight, layer.bias):
                if values is not None:
                    nn.init.uniform_(values, -bound, bound)


class _Stack(RecurrentHost):
    """Its directions are children, in the order of its states."""

    def flatten_parameters(self) -> None:
        """There is nothing to flatten."""

    def _run(
        self: Any, x: Tensor, batch_sizes: Tensor | None, hidden: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        hiddens: list[Tensor] = []
        memories: list[Tensor] = []
        forwards = x
        for direction in self.children():
            if hasattr(direction, "cell"):  # a user may have added other children
                index = len(hiddens)
                reverse = self.bidirectional and index % 2 == 1
                if index > 0 and not reverse and self.training:
                    x = torch.dropout(x, float(self.dropout), True)
                y, last, remembered = direction(
                    x, hidden[index], memory[index], batch_sizes, reverse
                )
                hiddens.append(last)
                memories.append(remembered)
                if self.bidirectional and not reverse:
                    forwards = y
                else:
                    x = torch.cat([forwards, y], -1) if reverse else y
        return x, torch.stack(hiddens), torch.stack(memories)

    def _states(
        self: Any, x: Tensor, batch: list[int], hidden: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        _check_width(x, self.input_size)
        start = [self.num_layers * (2 if self.bidirectional else 1)] + batch  # noqa: RUF005
        width = self.proj_size if self.proj_size > 0 else self.hidden_size
        units = self.hidden_size if self.mode == "LSTM" else 0
        return (
            _checked_state("hidden", hidden, start + [width], x),  # noqa: RUF005
            _checked_state("cell", memory, start + [units], x),  # noqa: RUF005
        )

    def _on_tensor(
        self: Any, x: Tensor, hidden: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if x.dim() not in [2, 3] or x.size(1 if x.dim() == 3 and self.batch_first else 0) == 0:
            raise ValueError(
                f"the input has shape {list(x.shape)}, "
                "expected 2 or 3 dimensions and at least one step"
            )
        if x.dim() == 2:
            first, remembered = self._states(x, torch.jit.annotate(list[int], []), hidden, memory)
            y, last, remembered = self._run(x[:, None], None, first[:, None], remembered[:, None])
            return y[:, 0], last[:, 0], remembered[:, 0]
        x = x.transpose(0, 1) if self.batch_first else x
        first, remembered = self._states(x, [x.size(1)], hidden, memory)
        y, last, remembered = self._run(x, None, first, remembered)
        return y.transpose(0, 1) if self.batch_first else y, last, remembered

    def _on_packed(
        self, x: PackedSequence, hidden: Tensor | None, memory: Tensor | None
    ) -> tuple[PackedSequence, Tensor, Tensor]:
        rows, batch_sizes, order, inverse = x
        first, remembered = self._states(rows, [int(batch_sizes[0])], hidden, memory)
        if order is not None:
            first, remembered = first.index_select(1, order), remembered.index_select(1, order)
        y, last, remembered = self._run(rows, batch_sizes, first, remembered)
        if inverse is not None:
            last, remembered = last.index_select(1, inverse), remembered.index_select(1, inverse)
        return PackedSequence(y, batch_sizes, order, inverse), last, remembered


class LSTM(_Stack, nn.LSTM):
    _original_type = nn.LSTM

    @_overload_method
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        pass

    @_overload_method
    def forward(
        self, input: PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
        pass

    def forward(self, input, hx=None):
        hidden, memory = _both_states(hx)
        if isinstance(input, PackedSequence):
            y, last, remembered = self._on_packed(input, hidden, memory)
        else:
            y, last, remembered = self._on_tensor(input, hidden, memory)
        return y, (last, remembered)


class GRU(_Stack, nn.GRU):
    _original_type = nn.GRU

    @_overload_method
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        pass

    @_overload_method
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        pass

    def forward(self, input, hx=None):
        if isinstance(input, PackedSequence):
            y, last, _ = self._on_packed(input, hx, None)
        else:
            y, last, _ = self._on_tensor(input, hx, None)
        return y, last


class RNN(_Stack, nn.RNN):
    _original_type = nn.RNN

    @_overload_method
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        pass

    @_overload_method
    def forward(
        self, input: PackedSequence, hx: Tensor | None = None
    ) -> tuple[PackedSequence, Tensor]:
        pass

    def forward(self, input, hx=None):
        if isinstance(input, PackedSequence):
            y, last, _ = self._on_packed(input, hx, None)
        else:
            y, last, _ = self._on_tensor(input, hx, None)
        return y, last


class _Cell(RecurrentHost, Recurrence):
    def _once(
        self: Any, x: Tensor, hidden: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if x.dim() not in [1, 2]:
            raise ValueError(f"the input has shape {list(x.shape)}, expected 1 or 2 dimensions")
        _check_width(x, self.input_size)
        batch, units = list(x.shape[:-1]), self.hidden_size if self.cell == "lstm" else 0
        first = _checked_state("hidden", hidden, batch + [self.hidden_size], x)  # noqa: RUF005
        remembered = _checked_state("cell", memory, batch + [units], x)  # noqa: RUF005
        if x.dim() == 2:
            return self.sweep(x[None], first, remembered, None, False)[1:]
        _, last, remembered = self.sweep(x[None, None], first[None], remembered[None], None, False)
        return last[0], remembered[0]


class LSTMCell(_Cell, nn.LSTMCell):
    _original_type = nn.LSTMCell

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, memory = _both_states(hx)
        return self._once(input, hidden, memory)


class _OneStateCell(_Cell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._once(input, hx, None)[0]


class GRUCell(_OneStateCell, nn.GRUCell):
    _original_type = nn.GRUCell


class RNNCell(_OneStateCell, nn.RNNCell):
    _original_type = nn.RNNCell


RECURRENT_TYPES: tuple[type[RecurrentHost], ...] = (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell)
