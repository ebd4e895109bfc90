"""transformers' mixtures of experts, which keep all the experts' weights in one parameter."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...layers import expert_hosts
from ...layers.expert_hosts import ExpertsHost, Stored, by_expert
from ...layers.experts import ExpertsLinear, PackedExperts
from ...layers.packed import LayerParts, PackedModule
from ...layers.subclasses import joined_class
from ...layers.trainable.loans import View, loans_of
from ...schemes import Config, PlainWeight
from .base import HostKind, LayerKind
from .customized import added_members, added_state, changed_behaviour

EXPERTS = "experts"
_ROUTERS = ("gate", "router", "shared_expert_gate")
# By the name of a class in transformers that lacks its standard interface.
_OTHER_HOSTS: dict[str, type[ExpertsHost]] = {
    "DbrxExperts": expert_hosts.DbrxExperts,
    "InklingSharedExperts": expert_hosts.InklingSharedExperts,
    "JetMoeParallelExperts": expert_hosts.JetMoeExperts,
    "Llama4TextExperts": expert_hosts.Llama4Experts,
}


def _is_stock(cls: type) -> bool:
    """transformers' decorator adds this method to the class that it is given."""
    return cls.__module__.startswith("transformers.") or "_apply_gate" in vars(cls)


def _host_type(module: nn.Module) -> type[ExpertsHost] | None:
    if vars(module).keys() >= {"has_gate", "has_bias", "is_transposed"}:
        return expert_hosts.StandardExperts if hasattr(module, "down_proj") else None
    stock = (cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers."))
    return _OTHER_HOSTS.get(next(stock, object).__name__)


def _place_of(host: nn.Module, path: str) -> tuple[nn.Module, str]:
    owner, _, name = path.rpartition(".")
    return host.get_submodule(owner), name


def _view_as_layer(host: nn.Module, stored: Stored, count: int | None) -> nn.Module:
    whole, bias = getattr(*_place_of(host, stored.weight)), None
    weight = nn.Parameter(by_expert(whole.detach(), stored, count), whole.requires_grad)
    if stored.bias:
        rows = getattr(*_place_of(host, stored.bias))
        bias = nn.Parameter(rows.detach().flatten(), rows.requires_grad)
    return ExpertsLinear(weight, bias).train(host.training)


def routers_in(module: nn.Module) -> list[nn.Module]:
    """The children that choose among the experts beside them."""
    children = module._modules
    if EXPERTS not in children and not any(
        c is not None and _host_type(c) for c in children.values()
    ):
        return []
    return [child for name in _ROUTERS if (child := children.get(name)) is not None]


class ExpertsHostKind(HostKind):
    name = EXPERTS

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, ExpertsHost) or _host_type(module) is not None

    def is_open(self, host: nn.Module) -> bool:
        return isinstance(host, ExpertsHost)

    def sources(self, host: nn.Module) -> dict[str, tuple[str, View | None]]:
        host_type: Any = _host_type(host)
        count = host_type._count(host)
        sources: dict[str, tuple[str, View | None]] = {}
        for name, stored in host_type._layout(host).items():
            view = partial(by_expert, stored=stored, count=count)
            sources[f"{name}.weight"] = stored.weight, view
            if stored.bias:
                sources[f"{name}.bias"] = stored.bias, torch.flatten
        return sources

    def hidden_layers(self, host: nn.Module) -> dict[str, nn.Module]:
        host_type = _host_type(host)
        if host_type is None or isinstance(host, ExpertsHost):
            return {}

        layout, count = host_type._layout(host), host_type._count(host)
        return {name: _view_as_layer(host, stored, count) for name, stored in layout.items()}

    def obstacle(self, host: nn.Module) -> str | None:
        own_forward = [name for name in added_members(host, _is_stock) if name == "forward"]
        reason = changed_behaviour(host, own_forward) or added_state(
            host, {*host._parameters, *host._buffers, *host._modules}
        )
        return reason and f"its module of experts {reason}"

    def open(self, host: Any) -> nn.Module:
        host_type, layers = _host_type(host), self.hidden_layers(host)
        if host_type is None or not layers:
            return host
        for stored in host_type._layout(host).values():
            for path in filter(None, (stored.weight, stored.bias)):
                owner, name = _place_of(host, path)
                delattr(owner, name)
                vars(owner)["_is_hf_initialized"] = True  # or loading would look for the parameter
        host._modules.update(layers)
        original = type(host)
        members = {"_original_type": original}
        host.__class__ = joined_class(original.__name__, (host_type, original), members)
        return host

    def finish(self, host: nn.Module) -> None:
        """A layer that is left gets the layout that loading gives it, and so the same bits."""
        for layer in host.children():
            if isinstance(layer, ExpertsLinear) and not loans_of(layer):
                layer.weight.data = layer.weight.data.contiguous()

    def close(self, host: Any) -> nn.Module:
        if not isinstance(host, ExpertsHost):
            return host
        layout, count = host._layout(host), host._count(host)
        host.__class__ = host._original_type  # type: ignore[assignment]
        for name, stored in layout.items():
            layer: Any = host._modules.pop(name)
            weight = layer.weight.detach().mT if stored.is_transposed else layer.weight.detach()
            weight = weight if count is None else weight.flatten(0, 1)
            setattr(
                *_place_of(host, stored.weight),
                nn.Parameter(weight.contiguous(), layer.weight.requires_grad),
            )
            if stored.bias:
                bias = layer.bias.detach().view(layer.num_experts, -1)
                setattr(*_place_of(host, stored.bias), nn.Parameter(bias, layer.bias.requires_grad))
        return host


class ExpertsKind(LayerKind):
    name = EXPERTS

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, (ExpertsLinear, PackedExperts))

    def obstacle(self, layer: nn.Module) -> str | None:
        return changed_behaviour(layer, []) or added_state(layer, {"weight", "bias"})

    def stored_weight(self, layer: Any) -> Tensor:
        return layer.weight.detach()

    def read(self, layer: Any) -> LayerParts:
        return LayerParts(PlainWeight(layer.weight.detach().flatten(0, 1)), layer.bias)

    def build(
        self, layer: Any, parts: LayerParts, config: Config, packed: Tensor | None, name: str
    ) -> PackedModule:
        count = layer.num_experts
        built = PackedExperts.from_parts(parts, config, packed, _name=name, num_experts=count)
        built._was_frozen = not layer.weight.requires_grad
        return built

    def restore(self, layer: Any, weight: nn.Parameter) -> nn.Module:
        return ExpertsLinear(weight, layer.bias)

    def input_rows(self, layer: nn.Module, x: Tensor) -> Tensor:
        return x.flatten(0, -2)
