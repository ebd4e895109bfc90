"""One linear layer of a mixture of experts, in float and packed.

Both take ``experts``, which has a few *slots* for each token. A slot holds an expert's number, or
the number of experts for none. ``x`` has a row for each token or for each slot, and the result has
one for each slot. With ``shares``, a token's results are multiplied by those and added up.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .packed import PackedModule


def rows_by_slot(x: Tensor, experts: Tensor) -> Tensor:
    return x if x.dim() == 3 else x[:, None].expand(-1, experts.shape[1], -1)


def add_shares(results: Tensor, shares: Tensor, experts: Tensor, count: int) -> Tensor:
    """In the operator's order, which is by expert."""
    dtype = torch.promote_types(results.dtype, torch.float32)
    terms = (results.to(dtype) * shares.to(dtype)[..., None]).where(experts[..., None] != count, 0)
    terms = terms.take_along_dim(experts.argsort(dim=1, stable=True)[..., None], 1)
    return sum(terms.unbind(1), terms.new_zeros(terms.shape[::2])).to(results.dtype)


class ExpertsLinear(nn.Module):
    """``weight`` is (experts, outputs, inputs). ``bias`` is one row, for all experts."""

    bias: nn.Parameter | None

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.num_experts = len(weight)
        self.weight = weight
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor | None = None) -> Tensor:
        rows = rows_by_slot(x, experts)
        biases: Any = (
            [None] * self.num_experts if self.bias is None else self.bias.chunk(self.num_experts)
        )
        results = x.new_zeros((*experts.shape, self.weight.shape[1]))
        for expert in experts[experts != self.num_experts].unique().tolist():
            own = experts == expert
            results[own] = F.linear(rows[own], self.weight[expert], biases[expert]).to(x.dtype)
        return results if shares is None else add_shares(results, shares, experts, self.num_experts)


class PackedExperts(PackedModule):
    """It packs all the experts' weights as one matrix, one below the other."""

    num_experts: int

    def forward(self, x: Tensor, experts: Tensor, shares: Tensor | None = None) -> Tensor:
        if shares is not None and self.needs_gradient(x, shares):
            results = self.run(x.float(), experts)  # the operator rounds only the total
            return add_shares(results, shares, experts, self.num_experts).to(x.dtype)
        return self.run(x, experts, shares)

    def needs_gradient(self, *inputs: Tensor) -> bool:
        """The operator has none with shares or a gate. A trace has to serve either way."""
        if torch.jit.is_tracing():
            return True
        return torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (*inputs, self.bias)
        )

    def run(
        self, x: Tensor, experts: Tensor, shares: Tensor | None = None, gate: str | None = None
    ) -> Tensor:
        options = self.config.operator_options()
        return torch.ops.fakelowp.experts_linear(
            x, self.packed, self.bias, experts, self.num_experts, shares, gate, **options
        )

    def weight_shape(self) -> list[int]:
        return [self.num_experts, self.out_features // self.num_experts, self.in_features]

    def extra_repr(self) -> str:
        sizes = f"{self.in_features} to {self.out_features // self.num_experts}"
        return f"{self.num_experts} experts of {sizes}, config={self.config}"
