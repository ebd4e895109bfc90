"""Emulated fp16 arithmetic."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..native.library import ops
from .base import Config, Fp16Sums
from .floats import FloatConfig
from .plain_weight import PlainWeight


@dataclass(frozen=True, eq=False)
class Fp16Config(Config):
    """fp16 inputs and weights, summed as an accelerator would.

    Args:
        accumulate: the type of the running sum, ``"fp16"`` or ``"fp32"``.
        chunk: sum runs of this many inputs separately, then add the runs; 0 for a single run.
        bias_first: start from the bias instead of adding it last.
        clamp: limit inputs to the finite fp16 range instead of letting them become infinite.
    """

    scheme = "fp16"
    first_options = ("accumulate", "chunk", "bias_first", "clamp")
    kinds = ("linear", "conv", "recurrent", "experts", "attention")

    accumulate: str = "fp16"
    chunk: int = 128
    bias_first: bool = False
    clamp: bool = True

    def __post_init__(self) -> None:
        self._check_choice("accumulate", ("fp16", "fp32"))
        self._check_integer("chunk", 0)
        self._check_choice("bias_first", (False, True))
        self._check_choice("clamp", (False, True))

    @property
    def has_fp16_range(self) -> bool:
        return True

    def fp16_sums(self) -> Fp16Sums | None:
        return Fp16Sums(1, self.chunk, True, self.bias_first) if self.accumulate == "fp16" else None

    @classmethod
    def caffe2(cls, op_name: str) -> "Fp16Config":
        """The config that reproduces one of Caffe2's four fakelowp FC operators."""
        configs = {
            "Fp16FCAcc16": cls("fp16"),
            "Fp16FCAcc32": cls("fp32"),
            "Fp16FCAcc16NNPI": cls("fp16", chunk=0, bias_first=True),
            "Fp16FCAcc32NNPI": cls("fp32", chunk=0, bias_first=True),
        }
        if op_name not in configs:
            raise ValueError(f"op_name is {op_name!r}, expected one of {', '.join(configs)}")
        return configs[op_name]

    def pack(self, weight: PlainWeight) -> Tensor:
        return ops.fp16_pack(weight.floats(), clamp=self.clamp)

    def operator_options(self) -> dict[str, Any]:
        return {"accumulate": self.accumulate, "chunk": self.chunk, "bias_first": self.bias_first}

    def fallbacks(self) -> list[Config]:
        return [FloatConfig(torch.float16)]
