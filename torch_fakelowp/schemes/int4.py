"""Four-bit weights."""

from dataclasses import dataclass

from torch import Tensor

from ..native.library import ops
from .base import Config
from .int8 import Int8Config
from .plain_weight import PlainWeight
from .rotation import lasting_factors


@dataclass(frozen=True, eq=False)
class Int4Config(Config):
    """Rotated weights, each one of 16 values, with one scale per output. Inputs get 8 bits.

    Give `convert` some ``calibration`` with it, which lowers the error a good deal.
    """

    scheme = "int4"
    converts_heads = False
    kinds = ("linear", "embedding", "recurrent", "experts", "attention")
    uses_calibration = True

    @property
    def rotates(self) -> bool:
        return True

    def pack_rotated(
        self, weight: PlainWeight, factors: Tensor | None, moments: Tensor | None = None
    ) -> Tensor:
        return ops.int4_pack(weight.floats(), factors, moments)

    def pack(self, weight: PlainWeight) -> Tensor:
        if weight.by_row:
            return ops.table_pack(weight.floats(), "int4")
        return self.pack_rotated(weight, None)

    def repack(self, weight: PlainWeight, old: Tensor) -> Tensor:
        if weight.by_row:
            return self.pack(weight)
        return self.pack_rotated(weight, lasting_factors(weight, old))

    def fallbacks(self) -> list[Config]:
        int8 = Int8Config()
        return [int8, *int8.fallbacks()]
