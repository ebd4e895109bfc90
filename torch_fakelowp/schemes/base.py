"""What every scheme's config provides, and the registry of schemes."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from ..native.library import ops
from .plain_weight import PlainWeight

_SCHEMES: dict[str, type["Config"]] = {}

SchemeOptions = tuple[str, str, int, int, bool, str, int]
# With their defaults.
OPERATOR_OPTIONS = {
    "activations": "group",
    "accumulate": "int32",
    "spill": 256,
    "chunk": 128,
    "bias_first": False,
    "gpu": "H100",
    "promote": 0,
}


@dataclass(frozen=True)
class Fp16Sums:
    """Which values on the way to a result have to fit fp16."""

    step: int  # the sum after each so many products; with 1, each product too
    run: int  # it starts again from 0 after so many, unless that is 0
    totals: bool  # the total of those runs
    bias_first: bool = False


@dataclass(frozen=True, eq=False)
class Config:
    """The base of all configs. Two that mean the same are equal.

    The first subclass to name a ``scheme`` is registered under it. Files store that name.
    """

    scheme: ClassVar[str]
    # The options that the scheme was first released with, which files always hold. One that is
    # added later is stored only when it is not at its default. A model that does not use it then
    # gives the same file as before, and still opens in the older release.
    first_options: ClassVar[tuple[str, ...]] = ()
    # int8 weights cost a language model's head more accuracy than all its other layers together.
    converts_heads: ClassVar[bool] = True
    # The kinds of layer that it can convert.
    kinds: ClassVar[tuple[str, ...]] = ("linear", "experts", "recurrent")
    uses_calibration: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "scheme" in vars(cls):
            _SCHEMES.setdefault(cls.scheme, cls)

    @classmethod
    def default_for(cls, weight: PlainWeight) -> "Config":
        """The config of this scheme that suits the weight best."""
        return cls()

    def pack(self, weight: PlainWeight) -> Tensor:
        """The weight in this scheme's packed form."""
        raise NotImplementedError

    @property
    def operator(self) -> str:
        """The name of its linear operator."""
        return f"{self.scheme}_linear"

    def operator_options(self) -> dict[str, Any]:
        """The keywords that its operators take from it."""
        return {}

    def scheme_options(self) -> SchemeOptions:
        """The last arguments of an operator that serves every scheme, for TorchScript."""
        options: Any = tuple((OPERATOR_OPTIONS | self.operator_options()).values())
        return options

    def multiply(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        """``F.linear`` with a packed weight."""
        return getattr(ops, self.operator)(x, packed, bias, **self.operator_options())

    @property
    def rotates(self) -> bool:
        """Whether it has `pack_rotated`."""
        return False

    def pack_rotated(
        self, weight: PlainWeight, factors: Tensor | None, moments: Tensor | None = None
    ) -> Tensor:
        """`pack` with these factors. ``moments`` count if the scheme `uses_calibration`."""
        raise NotImplementedError

    def repack(self, weight: PlainWeight, old: Tensor) -> Tensor:
        """Packs a changed weight. Values that were unpacked from ``old`` should not move."""
        return self.pack(weight)

    def surely_packs(self, weight: PlainWeight) -> bool:
        """Whether `pack` cannot refuse the weight. A scheme with limits of its own adds them."""
        return weight.is_ordinary()

    def advice(self, packed: Tensor) -> str | None:
        """What is worth a warning about this weight under this scheme."""
        return None

    def fallbacks(self) -> list["Config"]:
        """Ever more accurate configs, for a layer that this one moves too much."""
        return []

    @property
    def suits_tables(self) -> bool:
        """Whether a table that is tied to a layer of this scheme may be read in its packed form."""
        return True

    @property
    def has_fp16_range(self) -> bool:
        """Whether inputs or sums overflow past 65504."""
        return False

    def fp16_sums(self) -> Fp16Sums | None:
        """How it adds, if its running sums are fp16."""
        return None

    def without_saturation(self) -> "Config | None":
        """The same arithmetic with exact sums, if this scheme's sums can saturate."""
        return None

    def to_dict(self) -> dict[str, Any]:
        """The scheme and its options, as JSON values."""
        stored = {"scheme": self.scheme}
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in self.first_options or value != field.default:
                stored[field.name] = value
        return stored

    @classmethod
    def _from_options(cls, options: dict[str, Any]) -> "Config":
        return cls(**options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict().items()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an older release lacks the options that were added since."""
        vars(self).update({field.name: field.default for field in fields(self)} | state)

    def label(self) -> str:
        """The scheme, and the options that differ from its defaults."""
        return self._label_beside(type(self)())

    def _label_beside(self, plain: "Config") -> str:
        changed = [item for item in self.to_dict().items() if item not in plain.to_dict().items()]
        return " ".join([self.scheme, *(f"{name}={value}" for name, value in changed)])

    def _refuse(self, name: str, expected: str) -> None:
        value = getattr(self, name)
        raise ValueError(f"{type(self).__name__}: {name} is {value!r}, expected {expected}")

    def _check_choice(self, name: str, choices: tuple[object, ...]) -> None:
        value = getattr(self, name)
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            self._refuse(name, f"one of {', '.join(map(repr, choices))}")

    def _check_integer(self, name: str, least: int, most: int = 2**63 - 1) -> None:
        value = getattr(self, name)
        if type(value) is not int or not least <= value <= most:
            limits = f"from {least} to {most}" if most < 2**63 - 1 else f"of at least {least}"
            self._refuse(name, f"an integer {limits}")


def config_from_dict(stored: dict[str, Any]) -> Config:
    """The inverse of `Config.to_dict`."""
    options = dict(stored)
    scheme = options.pop("scheme", None)
    newer = "is unknown; it may be from a newer torch_fakelowp"
    if scheme not in _SCHEMES:
        raise ValueError(f"the scheme {scheme!r} {newer}")
    if unknown := options.keys() - {field.name for field in fields(_SCHEMES[scheme])}:
        raise ValueError(f"the {scheme} option {min(unknown)!r} {newer}")
    return _SCHEMES[scheme]._from_options(options)
