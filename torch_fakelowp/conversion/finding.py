"""Walks a model once, and lists its modules, its layers and their hosts."""

from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..layers.packed import LayerParts, PackedModule
from ..layers.trainable.layer import Trainable
from ..schemes import Config
from .kinds import HOST_KINDS, LAYER_KINDS, RECURRENT, HostKind, LayerKind
from .kinds.experts import EXPERTS
from .references import held_by_hooks, held_objects

# Set on a layer that was left or given an unusual config, or on the host that still hides it.
REASON = "_fakelowp_reason"


# Set on a model while it is being converted in place.
UNFINISHED = "_fakelowp_unfinished"


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


@dataclass(eq=False)
class FoundHost:
    module: nn.Module
    kind: HostKind
    names: list[str]
    hidden_layers: dict[str, nn.Module]

    def obstacle(self) -> str | None:
        """Why its hidden layers cannot be converted."""
        if self.kind.name == EXPERTS and self.names[0].rpartition(".")[2] == "base_layer":
            return "an adapter changes its experts' float weights on each call; merge it first"
        return self.kind.obstacle(self.module)


@dataclass(eq=False)
class FoundLayer:
    """A layer of a known kind, converted or not. A shared one has several names."""

    layer: nn.Module
    kind: LayerKind
    names: list[str]
    hosts: list[FoundHost] = field(default_factory=list)  # all that it lies in, outermost first
    hidden_in: FoundHost | None = None  # if so, `layer` is a view of part of that host

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def kind_name(self) -> str:
        """As ``kinds`` has it. The linear layers inside an LSTM are "recurrent"."""
        is_recurrent = any(host.kind.name == RECURRENT for host in self.hosts)
        return RECURRENT if is_recurrent else self.kind.name

    @property
    def packed(self) -> PackedModule | None:
        """The layer, if it is converted."""
        return self.layer if isinstance(self.layer, PackedModule) else None

    @property
    def trainable(self) -> Trainable | None:
        """The layer, if it is converted and has kept its float weight."""
        return self.layer if isinstance(self.layer, Trainable) else None

    @property
    def config(self) -> Config | None:
        """Of a layer that is converted in either way."""
        converted = self.packed or self.trainable
        return converted.config if converted else None

    @property
    def recorded_reason(self) -> str | None:
        owner = self.hidden_in.module if self.hidden_in else self.layer
        return vars(owner).get(REASON)

    def read(self) -> LayerParts:
        return self.kind.read(self.layer)

    def stored_weight(self) -> Tensor:
        return self.kind.stored_weight(self.layer)

    def sides(self) -> tuple[int, int]:
        """The outputs and inputs of a float layer's weight."""
        return self.kind.sides(self.layer)

    def obstacle(self) -> str | None:
        """Why replacing the layer would change its meaning, if it would."""
        if self.trainable:
            return "it is converted already, with trainable=True"
        if self.hidden_in and (reason := self.hidden_in.obstacle()):
            return reason
        reason = self.kind.obstacle(self.layer)
        return reason and f"it {reason}"


class Survey:
    """What one walk found, in the order of ``named_modules``.

    A module counts as a layer if it is of one of ``kinds``, or if a conversion has dealt with it.
    """

    def __init__(self, model: nn.Module, kinds: Container[str] = ("linear",)) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}, expected an nn.Module")
        self.model, self._kinds = model, kinds
        # Every module with all its names. Hidden layers are among them.
        self.modules: dict[nn.Module, list[str]] = {}
        self._layers: dict[nn.Module, FoundLayer] = {}
        self._hosts: dict[nn.Module, FoundHost] = {}
        self._visit(model, "", [], None)
        self.layers = list(self._layers.values())
        self.hosts = list(self._hosts.values())

    @cached_property
    def held(self) -> list[tuple[str, Any]]:
        """What the model's plain attributes hold; see `held_objects`."""
        return held_objects(self.modules)

    @cached_property
    def held_modules(self) -> set[nn.Module]:
        """Those that a plain attribute or a hook holds, and would go on calling if replaced."""
        in_attributes = (held for _, held in self.held if isinstance(held, nn.Module))
        return {*in_attributes, *held_by_hooks(self.modules)}

    def check_is_whole(self) -> None:
        if any(UNFINISHED in vars(module) for module in self.modules):
            raise ValueError(
                "converting this model in place was interrupted, and some of its float weights "
                "are gone; load the float model again"
            )

    def layer_for(self, module: nn.Module) -> FoundLayer | None:
        """Counts the module as a layer even if its kind was not asked for."""
        kind = next((kind for kind in LAYER_KINDS if kind.matches(module)), None)
        if kind is not None and module not in self._layers:
            self._layers[module] = FoundLayer(module, kind, self.modules[module])
            self.layers.append(self._layers[module])
        return self._layers.get(module)

    def recorded_reasons(self) -> dict[str, str]:
        return {found.name: found.recorded_reason for found in self.layers if found.recorded_reason}

    def _visit(
        self, module: nn.Module, name: str, hosts: list[FoundHost], hidden_in: FoundHost | None
    ) -> None:
        if module not in self.modules:
            self._classify(module, self.modules.setdefault(module, []), hosts)
        self.modules[module].append(name)
        if found := self._layers.get(module):
            found.hosts += hosts
            found.hidden_in = found.hidden_in or hidden_in
        host = self._hosts.get(module)
        hidden = host.hidden_layers if host else {}
        for child_name, child in {**hidden, **dict(module._modules.items())}.items():
            if child is not None:
                inside = [*hosts, host] if host else hosts
                self._visit(
                    child, join(name, child_name), inside, host if child_name in hidden else None
                )

    def _classify(self, module: nn.Module, names: list[str], hosts: list[FoundHost]) -> None:
        if kind := next((kind for kind in LAYER_KINDS if kind.matches(module)), None):
            is_hosted = any(host.kind.name == kind.name != "linear" for host in hosts)
            is_converted = isinstance(module, (PackedModule, Trainable))
            if is_hosted or is_converted or self._is_wanted(kind.name, module):
                self._layers[module] = FoundLayer(module, kind, names)
            return
        host = next((kind for kind in HOST_KINDS if kind.matches(module)), None)
        if host and (
            host.name == "linear" or host.is_open(module) or self._is_wanted(host.name, module)
        ):
            self._hosts[module] = FoundHost(module, host, names, host.hidden_layers(module))

    def _is_wanted(self, kind: str, module: nn.Module) -> bool:
        return kind in self._kinds or REASON in vars(module)
