"""Makes transformers' modules of experts call layers, where they held parameters.

Each class here is joined with the module's own, and says where that kept its weights.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .activations import function_of
from .experts import PackedExperts, add_shares
from .stand_ins import StandIn
from .trainable.loans import LENDS
from .watching import runs_only_its_forward


@dataclass(frozen=True)
class Stored:
    """Where the original module keeps one layer, as names of parameters."""

    weight: str
    is_transposed: bool = False  # (experts, inputs, outputs)
    bias: str | None = None


class ExpertsHost(nn.Module):
    _original_type: ClassVar[type[nn.Module]]

    @staticmethod
    def _layout(module: Any) -> dict[str, Stored]:
        """By the layer's name. peft would take one that ends in "_proj" for a linear layer."""
        raise NotImplementedError

    @staticmethod
    def _count(module: Any) -> int | None:
        """Of experts, if a weight holds them one below the other in two dimensions."""
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """It also takes the original module's keys."""
        for name, stored in {} if LENDS in vars(self) else self._layout(self).items():
            if isinstance(weight := state_dict.pop(prefix + stored.weight, None), Tensor):
                state_dict[f"{prefix}{name}.weight"] = by_expert(weight, stored, self._count(self))
            if isinstance(bias := state_dict.pop(f"{prefix}{stored.bias}", None), Tensor):
                state_dict[f"{prefix}{name}.bias"] = bias.flatten()
        super()._load_from_state_dict(state_dict, prefix, *rest)


def by_expert(weight: Tensor, stored: Stored, count: int | None) -> Tensor:
    """A view of (experts, outputs, inputs)."""
    weight = weight if count is None else weight.unflatten(0, (count, -1))
    return weight.transpose(-2, -1) if stored.is_transposed else weight


class StandardExperts(ExpertsHost):
    """The interface of ``use_experts_implementation``, which nearly all mixtures have."""

    # Some models look for these two while they load, to see whether they need initial values.
    gate_up_proj = property(lambda self: self._parameters.get("gate_up_proj", self.gate_up))
    down_proj = property(lambda self: self._parameters.get("down_proj", self.down))

    @staticmethod
    def _layout(module: Any) -> dict[str, Stored]:
        names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        return {
            n.removesuffix("_proj"): Stored(
                n, module.is_transposed, f"{n}_bias" if module.has_bias else None
            )
            for n in names
        }

    def _gate_for_operator(self: Any, x: Tensor) -> str | None:
        """The function's name, if the operator can apply the gate itself."""
        layer, function = self.gate_up, self._modules.get("act_fn")
        is_plain = (
            getattr(self._apply_gate, "__name__", "") == "_default_apply_gate"
            and function is not None
            # In half precision its code rounds more often, and only a stored stand-in may differ.
            and (x.dtype == torch.float32 or isinstance(function, StandIn))
            and isinstance(layer, PackedExperts)
            and runs_only_its_forward(function)
            and runs_only_its_forward(layer)
        )
        return function_of(function) if is_plain and not layer.needs_gradient(x) else None

    def _hidden(self: Any, x: Tensor, experts: Tensor) -> Tensor:
        if not self.has_gate:
            return self.act_fn(self.up(x, experts))
        if gate := self._gate_for_operator(x):
            return self.gate_up.run(x, experts, None, gate)
        hidden = self._apply_gate(self.gate_up(x, experts).flatten(0, 1))
        return hidden.unflatten(0, experts.shape)

    def forward(self: Any, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # Models name these two differently.
        experts, shares = sorted((*args, *kwargs.values()), key=Tensor.is_floating_point)
        hidden = self._hidden(hidden_states, experts)
        if not getattr(self, "has_post_expert_norm", False):
            return self.down(hidden, experts, shares)
        count = self.down.num_experts
        results = self.down(hidden, experts).flatten(0, 1)
        results = self._apply_post_expert_norm(results, experts.flatten().clamp(max=count - 1))
        return add_shares(results.unflatten(0, experts.shape), shares, experts, count)


class Llama4Experts(ExpertsHost):
    """Its input has every token once for each expert, as zeros where that was not chosen."""

    @staticmethod
    def _layout(module: Any) -> dict[str, Stored]:
        return {name: Stored(f"{name}_proj", is_transposed=True) for name in ("gate_up", "down")}

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        x, count = hidden_states.reshape(-1, self.hidden_size), self.num_experts
        owners = torch.arange(count, device=x.device).repeat_interleave(x.shape[0] // count)
        experts = owners.where(x.any(-1), count)[:, None]
        gate, up = self.gate_up(x, experts).chunk(2, -1)
        return self.down(up * self.act_fn(gate), experts)[:, 0]


class DbrxExperts(ExpertsHost):
    @staticmethod
    def _layout(module: Any) -> dict[str, Stored]:
        return {
            name: Stored(f"mlp.{name}", is_transposed=name == "w2") for name in ("w1", "v1", "w2")
        }

    @staticmethod
    def _count(module: Any) -> int:
        return module.num_experts

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        x = hidden_states.reshape(-1, self.hidden_size)
        hidden = self.mlp.activation_fn(self.w1(x, top_k_index)) * self.v1(x, top_k_index)
        return self.w2(hidden, top_k_index, top_k_weights).view(
            hidden_states.shape[0], -1, self.hidden_size
        )


class JetMoeExperts(ExpertsHost):
    """Its input is sorted by expert already."""

    @staticmethod
    def _layout(module: Any) -> dict[str, Stored]:
        return {"proj": Stored("weight")}

    def forward(self: Any, inputs: Tensor, expert_size: list[int]) -> Tensor:
        experts = torch.repeat_interleave(torch.as_tensor(expert_size, device=inputs.device))
        return self.proj(inputs, experts[:, None])[:, 0]


class InklingSharedExperts(ExpertsHost):
    """Every token meets every expert."""

    @staticmethod
    def _layout(module: Any) -> dict[str, Stored]:
        return {name: Stored(f"{name}_proj") for name in ("gate", "up", "down")}

    def forward(self: Any, hidden_states: Tensor, gammas: Tensor) -> Tensor:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        experts = torch.arange(self.n_shared_experts, device=x.device).expand(x.shape[0], -1)
        hidden = self.act_fn(self.gate(x, experts)) * self.up(x, experts)
        return self.down(hidden, experts, gammas.reshape(experts.shape)).view(hidden_states.shape)
