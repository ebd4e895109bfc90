"""torch's attention and its encoder, which both bypass their linear layers."""

from functools import partial
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ...layers.attention import INPUT_PROJECTIONS, MultiheadAttention, projections_of, third_of
from ...layers.packed import PackedModule
from ...layers.trainable.loans import View
from .base import HostKind
from .customized import added_members, added_state, changed_behaviour

# On an open host: what `close` has to put back.
_CLOSED = "_fakelowp_closed"
_STATE = frozenset(
    "in_proj_weight in_proj_bias q_proj_weight k_proj_weight v_proj_weight "
    "bias_k bias_v out_proj".split()
)


class AttentionKind(HostKind):
    """``nn.MultiheadAttention`` keeps three projections in one tensor, and calls no layer."""

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.MultiheadAttention)

    def hidden_layers(self, host: Any) -> dict[str, nn.Module]:
        return {} if isinstance(host, MultiheadAttention) else dict(projections_of(host))

    def sources(self, host: Any) -> dict[str, tuple[str, View | None]]:
        sources: dict[str, tuple[str, View | None]] = {}
        for index, name in enumerate(INPUT_PROJECTIONS):
            sources[f"{name}.weight"] = f"{name}_weight", None
            for part in ("weight", "bias"):
                if getattr(host, f"in_proj_{part}") is not None:
                    sources[f"{name}.{part}"] = f"in_proj_{part}", partial(third_of, index)
        return sources

    def obstacle(self, host: Any) -> str | None:
        reason = changed_behaviour(
            host, added_members(host, lambda cls: cls is nn.MultiheadAttention)
        )
        reason = reason or added_state(host, _STATE)
        if not reason and (host.out_proj._forward_hooks or host.out_proj._forward_pre_hooks):
            reason = "has hooks on out_proj, which would start to fire"
        return reason and f"its attention module {reason}"

    def open(self, host: Any) -> nn.Module:
        if isinstance(host, MultiheadAttention):
            return host
        opened = MultiheadAttention._around(host)
        if type(host) is not nn.MultiheadAttention:
            vars(opened)[_CLOSED] = type(host)
        return opened

    def close(self, host: Any) -> nn.Module:
        if not isinstance(host, MultiheadAttention):
            return host
        closed = host.to_torch()
        closed.__class__ = vars(host).pop(_CLOSED, nn.MultiheadAttention)
        return closed

    def finish(self, host: Any) -> None:
        if isinstance(host, MultiheadAttention):
            host._release_fused_parameters()


class EncoderKind(HostKind):
    """torch's encoder has a fused path that reads the weights itself."""

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerEncoder))

    @staticmethod
    def _switch(host: nn.Module) -> str:
        is_stack = isinstance(host, nn.TransformerEncoder)
        return "use_nested_tensor" if is_stack else "activation_relu_or_gelu"

    def open(self, host: nn.Module) -> nn.Module:
        vars(host).setdefault(_CLOSED, getattr(host, self._switch(host), False))
        setattr(host, self._switch(host), type(vars(host)[_CLOSED])(0))
        return host

    def close(self, host: nn.Module) -> nn.Module:
        if _CLOSED in vars(host):
            setattr(host, self._switch(host), vars(host).pop(_CLOSED))
        return host


def _open_encoder_layer(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """For a layer that is placed by hand. TorchScript would otherwise compute around it."""
    if isinstance(child, PackedModule) and isinstance(parent, nn.TransformerEncoderLayer):
        EncoderKind().open(parent)


register_module_module_registration_hook(_open_encoder_layer)
