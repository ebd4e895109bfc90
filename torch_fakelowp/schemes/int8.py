"""Dense int8 weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..native.library import ops
from .base import Config
from .floats import FloatConfig
from .plain_weight import PlainWeight
from .rotation import lasting_factors


@dataclass(frozen=True, eq=False)
class Int8Config(Config):
    """int8 weights with one scale per output, and inputs quantized on each call.

    Args:
        activations: ``"group"`` (a step for each 32 inputs), ``"row"`` or ``"int16"``.
            Unrotated, ``None`` means ``"group"``, or ``"row"`` with int16 sums.
        accumulate: ``"int32"`` is exact. ``"int16"`` saturates as FBGEMM's acc16 does.
        spill: int16 sums are moved to a wide total after this many inputs.
        outlier_bits: weights that need more bits than this are summed apart, exactly.
        rotate: balance and rotate inputs and weights before rounding, and give each row one
            scale. It is the fastest and the most accurate, and takes none of the other options.
            ``None`` means that it is on unless one of those is given.
        center: for a rotated head or table whose rows have much in common, keep that part apart
            in float32. It changes nothing for any other weight.
    """

    scheme = "int8"
    first_options = ("activations", "accumulate", "spill", "outlier_bits")
    converts_heads = False

    activations: str | None = None
    accumulate: str = "int32"
    spill: int = 256
    outlier_bits: int | None = None
    rotate: bool | None = None
    center: bool = False

    def __post_init__(self) -> None:
        self._check_choice("activations", (None, "group", "row", "int16"))
        self._check_choice("accumulate", ("int32", "int16"))
        self._check_integer("spill", 2)
        if self.spill % 2:
            self._refuse("spill", "an even number")
        if self.outlier_bits is not None:
            self._check_integer("outlier_bits", 1, 8)
        self._check_choice("rotate", (None, False, True))
        if self.rotate is None:
            given = self.activations, self.accumulate, self.spill, self.outlier_bits
            object.__setattr__(self, "rotate", given == (None, "int32", 256, None))
        self._check_choice("center", (False, True))
        if self.rotate:
            self._check_rotated()
        elif self.center:
            self._refuse("center", "False without rotation")
        if self.accumulate == "int16" and self.effective_activations != "row":
            raise ValueError(
                f"Int8Config: activations is {self.activations!r}, but int16 sums take only 'row'"
            )

    def _check_rotated(self) -> None:
        allowed = {
            "activations": (None, "row"),
            "accumulate": ("int32",),
            "outlier_bits": (None,),
            "spill": (256,),
        }
        for name, choices in allowed.items():
            if getattr(self, name) not in choices:
                self._refuse(name, f"{choices[-1]!r} with rotate=True")

    @property
    def kinds(self) -> tuple[str, ...]:  # type: ignore[override]
        others = () if self.center else ("conv", "recurrent", "experts")
        return ("linear", "embedding", *others, "attention")

    @property
    def effective_activations(self) -> str:
        """``activations``, with the default filled in."""
        return self.activations or ("row" if self.rotate or self.accumulate == "int16" else "group")

    def to_dict(self) -> dict[str, Any]:
        stored = super().to_dict() | {"activations": self.effective_activations}
        return {name: value for name, value in stored.items() if (name, value) != ("rotate", False)}

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> Config:
        """Files hold ``rotate`` only where it is on."""
        return super()._from_options({"rotate": False} | options)

    def label(self) -> str:
        label = self._label_beside(Int8Config(rotate=self.rotate))
        return label.replace("int8", "int8 rotate=True") if self.rotate else label

    @classmethod
    def default_for(cls, weight: PlainWeight) -> Config:
        """Rotating would round a weight again that is integers already."""
        return cls(rotate=weight.scale is None)

    def pack(self, weight: PlainWeight) -> Tensor:
        if weight.by_row:
            return ops.table_pack(weight.floats(), "int8")
        if self.rotate:
            return self.pack_rotated(weight, None)
        return ops.int8_pack(
            weight.values, weight.scale, weight.zero_point, outlier_bits=self.outlier_bits
        )

    @property
    def rotates(self) -> bool:
        return bool(self.rotate)

    def pack_rotated(
        self, weight: PlainWeight, factors: Tensor | None, moments: Tensor | None = None
    ) -> Tensor:
        return ops.rotated_int8_pack(weight.floats(), factors, weight.taps, center=self.center)

    def repack(self, weight: PlainWeight, old: Tensor) -> Tensor:
        if not self.rotate or weight.by_row or old.is_meta:
            return self.pack(weight)
        factors = lasting_factors(weight, old)
        return ops.rotated_int8_pack(weight.floats(), factors, weight.taps, old, center=self.center)

    @property
    def operator(self) -> str:
        return "rotated_int8_linear" if self.rotate else "int8_linear"

    def operator_options(self) -> dict[str, Any]:
        if self.rotate:
            return {}
        return {
            "activations": self.effective_activations,
            "accumulate": self.accumulate,
            "spill": self.spill,
        }

    def fallbacks(self) -> list[Config]:
        if self.rotate:
            return [FloatConfig(torch.float16)]
        return [Int8Config(activations="int16"), FloatConfig(torch.float16)]

    def without_saturation(self) -> Config | None:
        if self.accumulate != "int16":
            return None
        return replace(self, activations="row", accumulate="int32")
