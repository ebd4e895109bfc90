"""torch's attention and its encoder, which both bypass their linear layers."""

from typing import Any

from torch import nn

from ...layers.attention import MultiheadAttention, projections_of
from .base import HostKind
from .customized import added_state, changed_behaviour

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

    def obstacle(self, host: Any) -> str | None:
        reason = changed_behaviour(host, lambda cls: cls is nn.MultiheadAttention)
        reason = reason or added_state(host, _STATE)
        if not reason and (host.out_proj._forward_hooks or host.out_proj._forward_pre_hooks):
            reason = "has hooks on out_proj, which would start to fire"
        return reason and f"its attention module {reason}"

    def open(self, host: Any) -> nn.Module:
        return host if isinstance(host, MultiheadAttention) else MultiheadAttention._around(host)

    def finish(self, host: Any) -> None:
        host._release_fused_parameters()
        host._describe_fused_weights()


class EncoderKind(HostKind):
    """torch's encoder has a fused path that reads the weights itself."""

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerEncoder))

    def open(self, host: nn.Module) -> nn.Module:
        if isinstance(host, nn.TransformerEncoder):
            host.use_nested_tensor = False
        elif isinstance(host, nn.TransformerEncoderLayer):
            host.activation_relu_or_gelu = 0
        return host
