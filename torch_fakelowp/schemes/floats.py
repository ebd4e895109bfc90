"""Packed float weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..native.library import ops
from .base import Config
from .plain_weight import PlainWeight


@dataclass(frozen=True, eq=False)
class FloatConfig(Config):
    """Float weights, packed once, with float32 sums in a fixed order.

    Args:
        weight_dtype: how the weight is stored: float32, float16 or bfloat16.
    """

    scheme = "float"
    first_options = ("weight_dtype",)
    kinds = ("linear", "embedding", "conv", "recurrent", "experts", "attention")

    weight_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        self._check_choice("weight_dtype", (torch.float32, torch.float16, torch.bfloat16))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"weight_dtype": str(self.weight_dtype).removeprefix("torch.")}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Config:
        name = options.get("weight_dtype", "float32")
        return cls(**options | {"weight_dtype": vars(torch).get(name, name)})

    def pack(self, weight: PlainWeight) -> Tensor:
        if weight.by_row:
            return ops.table_pack(weight.floats(), self.to_dict()["weight_dtype"])
        # The AOTInductor of torch 2.9 mixes up dtype arguments, and float32 needs none.
        dtype = None if self.weight_dtype == torch.float32 else self.weight_dtype
        return ops.float_pack(weight.floats(), dtype=dtype)

    def fallbacks(self) -> list[Config]:
        return [FloatConfig(torch.float16)] if self.weight_dtype == torch.bfloat16 else []
