"""peft's wrappers, which add trainable layers around a base layer."""

from typing import Any

from torch import nn

from ...layers.float_layers import is_linear_like
from .base import HostKind


def adapters_in(module: nn.Module) -> list[nn.Module]:
    """The children of a peft module that exist to be trained."""
    names = [
        *getattr(type(module), "adapter_layer_names", ()),
        *vars(module).get("adapter_layer_names", ()),
    ]
    if type(module).__module__.startswith("peft."):
        names.append("prompt_encoder")
        # peft merges the adapter into torch's attention on every call.
        if isinstance(module._modules.get("base_layer"), nn.MultiheadAttention):
            names.append("base_layer")
    return [child for name, child in module.named_children() if name in names]


class AdapterKind(HostKind):
    """An adapter's base layer is frozen, whenever the adapter was added."""

    def matches(self, module: nn.Module) -> bool:
        base = module._modules.get("base_layer") if "fan_in_fan_out" in vars(module) else None
        return base is not None and is_linear_like(base)

    def open(self, host: nn.Module) -> nn.Module:
        return host

    def close(self, host: Any) -> nn.Module:
        host.base_layer.weight.requires_grad_(False)  # as peft would have left a float base
        return host
