"""torch's recurrent modules and their cells, in float or dynamically quantized."""

from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic as quantized

from ...layers.float_layers import linear_from
from ...layers.recurrence import Direction
from ...layers.recurrent import RECURRENT_TYPES, RecurrentHost, place_of
from ...layers.subclasses import joined_class
from ...layers.trainable.loans import View
from ..references import plain_attributes
from .base import HostKind
from .customized import added_members, added_state, changed_behaviour, clashing_members

RECURRENT = "recurrent"
_QUANTIZED = (
    quantized.LSTM,
    quantized.GRU,
    quantized.LSTMCell,
    quantized.GRUCell,
    quantized.RNNCell,
)
_STOCK = tuple(cls._original_type for cls in RECURRENT_TYPES)
_CLASHING = clashing_members(nn.LSTM, RECURRENT_TYPES) - {"bias"}
_SETTINGS = (
    "input_size",
    "hidden_size",
    "bias",
    "num_layers",
    "batch_first",
    "dropout",
    "bidirectional",
    "nonlinearity",
)


def is_quantized_recurrent(module: nn.Module) -> bool:
    return isinstance(module, _QUANTIZED)


def _in_float(host: Any) -> Any:
    """A quantized module as the float one that it stands for."""
    if not is_quantized_recurrent(host):
        return host
    float_type = getattr(nn, next(cls.__name__ for cls in _QUANTIZED if isinstance(host, cls)))
    settings = {name: getattr(host, name) for name in _SETTINGS if hasattr(host, name)}
    restored = float_type(**settings, device="meta").train(host.training)
    values: dict[str, Tensor] = host.get_weight() | host.get_bias()
    for name in list(restored._parameters):
        if restored._parameters[name] is not None:
            setattr(restored, name, nn.Parameter(values[name].detach().dequantize(), False))
    return restored


def _cell_of(host: Any) -> str:
    if isinstance(host, nn.RNNBase):
        return host.mode.lower()
    if isinstance(host, nn.RNNCell):
        return f"rnn_{host.nonlinearity}"
    return "lstm" if isinstance(host, nn.LSTMCell) else "gru"


def _members_beyond_stock(host: nn.Module) -> list[str]:
    return added_members(host, lambda cls: cls in _STOCK + _QUANTIZED)


class RecurrentKind(HostKind):
    name = RECURRENT

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, _STOCK + _QUANTIZED)

    def is_open(self, host: nn.Module) -> bool:
        return isinstance(host, RecurrentHost)

    def hidden_layers(self, host: nn.Module) -> dict[str, nn.Module]:
        if self.is_open(host):
            return {}
        source = _in_float(host)
        # By its own list, since parametrizing or pruning takes a weight out of the parameters.
        names = getattr(source, "_flat_weights_names", ("weight_ih", "weight_hh"))
        layers: dict[str, nn.Module] = {}
        for name in names:
            path, part = place_of(name)  # type: ignore[misc]
            if part == "weight":
                weight, bias = (
                    getattr(source, name),
                    source._parameters.get(name.replace("weight", "bias")),
                )
                weight = (
                    weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.detach())
                )
                layers[path] = linear_from(weight, bias).train(host.training)
        return layers

    def sources(self, host: nn.Module) -> dict[str, tuple[str, View | None]]:
        places = {name: place_of(name) for name, _ in host.named_parameters(recurse=False)}
        return {".".join(place): (name, None) for name, place in places.items() if place}

    def obstacle(self, host: nn.Module) -> str | None:
        members = _members_beyond_stock(host)
        if is_quantized_recurrent(host):
            reason = changed_behaviour(host, members)
        else:
            reason = changed_behaviour(
                host, sorted(_CLASHING.intersection([*members, *plain_attributes(host)]))
            )
            reason = reason or added_state(host, set(filter(place_of, host._parameters)))
        return reason and f"its recurrent module {reason}"

    def open(self, host: Any) -> nn.Module:
        if self.is_open(host):
            return host
        host = _in_float(host)
        layers, cell = self.hidden_layers(host), _cell_of(host)
        host._parameters.clear()
        if isinstance(host, nn.RNNBase):
            vars(host).update(_flat_weights_names=[], _flat_weights=[], _flat_weight_refs=[])
            directions: dict[str, dict[str, nn.Module]] = {}
            for path, layer in layers.items():
                direction, name = path.split(".")
                directions.setdefault(direction, {})[name] = layer
            layers = {
                name: Direction(cell, own).train(host.training) for name, own in directions.items()
            }
        else:
            host.cell = cell
        host._modules.update(layers)
        original = type(host)
        ours = next(cls for cls in RECURRENT_TYPES if isinstance(host, cls._original_type))
        if original not in _STOCK:  # ours comes between, so that `super().forward` reaches it
            ours = joined_class(original.__name__, (original, ours), {"_original_type": original})
        host.__class__ = ours
        return host

    def close(self, host: Any) -> nn.Module:
        if not self.is_open(host):
            return host
        is_stack = isinstance(host, nn.RNNBase)
        names = (
            list(chain(*host._all_weights))
            if is_stack
            else ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]
        )
        parameters = {name: getattr(host, name) for name in names}
        host.__class__ = host._original_type
        for path, _ in filter(None, map(place_of, names)):
            host._modules.pop(path.partition(".")[0], None)
        host._parameters.update(parameters)
        if is_stack:
            host._flat_weights_names = names
            host._init_flat_weights()
        else:
            del host.cell
        return host
