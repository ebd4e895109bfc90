"""Multi-head attention whose projections are ordinary layers.

``nn.MultiheadAttention`` reads its weights directly and never calls a layer, so it is replaced.
"""

# TorchScript would read a comment on the line of each definition as a type.
# mypy: disable-error-code="no-untyped-def, override"

from typing import Any

import torch
from torch import Tensor, nn

from ..schemes import Config
from .attention_core import attend, join_heads, split_heads
from .float_layers import linear_from
from .linear import layer_type_for
from .weight.sources import StackedSource
from .weight.tensor import PackedWeight

# These branch on shapes, which torch.fx cannot follow.
torch.fx.wrap("split_heads")
torch.fx.wrap("attend")
torch.fx.wrap("join_heads")

INPUT_PROJECTIONS = ("q_proj", "k_proj", "v_proj")
PROJECTIONS = (*INPUT_PROJECTIONS, "out_proj")
_SETTINGS = "embed_dim kdim vdim num_heads head_dim dropout batch_first add_zero_attn training"


def third_of(index: int, whole: Tensor) -> Tensor:
    return whole.narrow(0, index * len(whole) // 3, len(whole) // 3)


def _view(parameter: Any, index: int) -> Any:
    """One third of a fused parameter."""
    if parameter is None:
        return None
    return nn.Parameter(third_of(index, parameter.detach()), parameter.requires_grad)


def projections_of(attention: nn.MultiheadAttention) -> dict[str, nn.Linear]:
    """torch's projections as layers, which share its memory."""
    layers = {}
    for index, name in enumerate(INPUT_PROJECTIONS):
        weight = getattr(attention, f"{name}_weight")
        weight = _view(attention.in_proj_weight, index) if weight is None else weight
        layers[name] = linear_from(weight, _view(attention.in_proj_bias, index)).train(
            attention.training
        )
    return layers | {"out_proj": attention.out_proj}


class MultiheadAttention(nn.MultiheadAttention):
    """Stands in for ``nn.MultiheadAttention``, with the same arguments and ``forward``.

    Its children are ``q_proj``, ``k_proj``, ``v_proj`` and ``out_proj``: our layers under
    ``config``, or float ones without it. It also loads torch's keys, such as ``in_proj_weight``.
    """

    __constants__ = ["batch_first", "_is_exact"]  # noqa: RUF012
    _is_exact = False  # whether it attends with our operator

    def __init__(self, *args: Any, config: Config | None = None, **kwargs: Any) -> None:
        attention = nn.MultiheadAttention(*args, **kwargs)
        self._set_up(attention)
        if config is not None:
            for name in PROJECTIONS:
                setattr(self, name, layer_type_for(config).from_float(getattr(self, name), config))
        self._release_fused_parameters()

    @classmethod
    def _around(cls, attention: nn.MultiheadAttention) -> "MultiheadAttention":
        """Shares the parameters of ``attention``."""
        self = cls.__new__(cls)
        self._set_up(attention)
        return self

    def _set_up(self, attention: nn.MultiheadAttention) -> None:
        nn.Module.__init__(self)
        for name in _SETTINGS.split():
            setattr(self, name, getattr(attention, name))
        layers = projections_of(attention)
        self.q_proj, self.k_proj, self.v_proj = (layers[name] for name in INPUT_PROJECTIONS)
        self.add_module("out_proj", layers["out_proj"])
        self.bias_k, self.bias_v = attention.bias_k, attention.bias_v
        # nn.TransformerEncoderLayer's fused path, which calls no layer, needs this to be True.
        self._qkv_same_embed_dim = False

    def _release_fused_parameters(self) -> None:
        """Gives its own memory to whatever is still a third of a fused parameter."""
        for name in INPUT_PROJECTIONS:
            for parameter in self.get_submodule(name).parameters():
                if parameter.untyped_storage().nbytes() > parameter.nbytes:
                    parameter.data = parameter.data.clone()

    def _fused(self, name: str) -> Any:
        if f"in_proj_{name}" in self._parameters:  # it lends that to trainable layers
            return self._parameters[f"in_proj_{name}"]
        parts = [getattr(layer, name) for layer in (self.q_proj, self.k_proj, self.v_proj)]
        if parts[0] is None or not (name == "bias" or self.kdim == self.vdim == self.embed_dim):
            return None
        if torch.compiler.is_compiling():
            return torch.cat(parts)
        fused: Any = PackedWeight.over(StackedSource(parts))
        # While loading, transformers draws anew any weight that lacks this mark.
        fused._is_hf_initialized = hasattr(parts[0], "_is_hf_initialized")
        return fused

    def _reset_parameters(self) -> None:
        """As torch's, which leaves the weight of ``out_proj`` alone."""
        inputs = [getattr(self, name) for name in INPUT_PROJECTIONS]
        fused = self.in_proj_weight
        for weight in [layer.weight for layer in inputs] if fused is None else [fused]:
            nn.init.xavier_uniform_(weight)
        for bias in (layer.bias for layer in (*inputs, self.out_proj) if layer.bias is not None):
            nn.init.zeros_(bias)
        for extra in (self.bias_k, self.bias_v):
            if extra is not None:
                nn.init.xavier_normal_(extra)

    # TorchScript gives these two the type of whichever branch it keeps, so they have no annotation.
    @property
    def in_proj_weight(self):
        if not torch.jit.is_scripting():
            return self._fused("weight")
        else:
            return torch.cat([self.q_proj.weight, self.k_proj.weight, self.v_proj.weight])

    @property
    def in_proj_bias(self):
        if not torch.jit.is_scripting():
            return self._fused("bias")
        elif self.q_proj.bias is None:
            return None
        else:
            return torch.cat([self.q_proj.bias, self.k_proj.bias, self.v_proj.bias])

    def to_torch(self) -> nn.MultiheadAttention:
        """torch's module, from projections that are all float layers."""
        layers = [self.q_proj, self.k_proj, self.v_proj]
        sizes = {"kdim": self.kdim, "vdim": self.vdim}
        attention = nn.MultiheadAttention(self.embed_dim, self.num_heads, device="meta", **sizes)
        for name in _SETTINGS.split():
            setattr(attention, name, getattr(self, name))

        def stacked(thirds: list[Any]) -> Any:
            if thirds[0] is None:
                return None
            return nn.Parameter(torch.cat(thirds).detach(), any(t.requires_grad for t in thirds))

        if attention._qkv_same_embed_dim:
            attention.in_proj_weight = stacked([layer.weight for layer in layers])
        else:
            for name, layer in zip(INPUT_PROJECTIONS, layers, strict=True):
                setattr(attention, f"{name}_weight", layer.weight)
        attention.in_proj_bias = stacked([layer.bias for layer in layers])
        attention.out_proj, attention.bias_k, attention.bias_v = (
            self.out_proj,
            self.bias_k,
            self.bias_v,
        )
        return attention

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        def take(name: str) -> Tensor | None:
            return None if name in self._parameters else state_dict.pop(prefix + name, None)

        for part in ("weight", "bias"):
            if (fused := take(f"in_proj_{part}")) is not None:
                for name, third in zip(INPUT_PROJECTIONS, fused.tensor_split(3), strict=True):
                    state_dict[f"{prefix}{name}.{part}"] = third
        for name in INPUT_PROJECTIONS:
            if (weight := take(f"{name}_weight")) is not None:
                state_dict[f"{prefix}{name}.weight"] = weight
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        projected = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        heads = split_heads(
            projected,
            (self.bias_k, self.bias_v, self.add_zero_attn),
            self.num_heads,
            self.batch_first,
            attn_mask,
            key_padding_mask,
            is_causal,
        )
        dropout = float(self.dropout) if self.training else 0.0
        if hasattr(self, "products"):
            mixed, shares = self.products(
                heads[0], heads[1], heads[2], heads[3], False, None, dropout
            )
            weights = shares if need_weights else None
        else:
            mixed, weights = attend(heads, dropout, need_weights, self._is_exact)
        mixed, weights = join_heads(
            mixed, weights, projected[0], self.batch_first, average_attn_weights
        )
        return self.out_proj(mixed), weights
