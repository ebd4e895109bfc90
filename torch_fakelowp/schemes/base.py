"""The options of each kind of layer."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch

from ..native.library import ops


def _check_choice(config: object, name: str, choices: tuple[object, ...]) -> None:
    value = getattr(config, name)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        expected = ", ".join(map(repr, choices))
        raise ValueError(
            f"{type(config).__name__}: {name} is {value!r}, expected one of {expected}"
        )


def _check_integer(config: object, name: str, least: int, most: int = 2**63 - 1) -> None:
    value = getattr(config, name)
    if type(value) is not int or not least <= value <= most:
        expected = f"from {least} to {most}" if most < 2**63 - 1 else f"of at least {least}"
        raise ValueError(
            f"{type(config).__name__}: {name} is {value!r}, expected an integer {expected}"
        )


def checked_block(owner: str, block: Any) -> tuple[int, int]:
    """``block`` as a pair of positive integers."""
    pair = tuple(block) if isinstance(block, (tuple, list)) else ()
    if len(pair) != 2 or not all(type(size) is int and size >= 1 for size in pair):
        raise ValueError(f"{owner}: block is {block!r}, expected positive (outputs, inputs)")
    return pair


@dataclass(frozen=True, eq=False)
class Config:
    """The base of all configs. Two that mean the same are equal."""

    scheme: ClassVar[str]
    # int8 weights cost a language model's head more accuracy than all its other layers together.
    converts_heads: ClassVar[bool] = True

    def to_dict(self) -> dict[str, Any]:
        """The scheme and its options, as JSON values."""
        return {"scheme": self.scheme, **asdict(self)}

    @property
    def has_fp16_range(self) -> bool:
        """Whether inputs or sums overflow past 65504."""
        return False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash(tuple(self.to_dict().items()))

    def label(self) -> str:
        """The scheme, and the options that differ from its defaults."""
        defaults = type(self)().to_dict()
        changed = [
            f"{name}={value}" for name, value in self.to_dict().items() if value != defaults[name]
        ]
        return " ".join([self.scheme, *changed])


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

    accumulate: str = "fp16"
    chunk: int = 128
    bias_first: bool = False
    clamp: bool = True

    def __post_init__(self) -> None:
        _check_choice(self, "accumulate", ("fp16", "fp32"))
        _check_integer(self, "chunk", 0)
        _check_choice(self, "bias_first", (False, True))
        _check_choice(self, "clamp", (False, True))

    @property
    def has_fp16_range(self) -> bool:
        return True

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


@dataclass(frozen=True, eq=False)
class Int8Config(Config):
    """int8 weights with one scale per output, and inputs quantized on each call.

    Args:
        activations: ``"group"`` (a step for each 32 inputs), ``"row"`` or ``"int16"``.
            ``None`` means ``"group"``, or ``"row"`` with int16 sums.
        accumulate: ``"int32"`` is exact. ``"int16"`` saturates as FBGEMM's acc16 does.
        spill: int16 sums are moved to a wide total after this many inputs.
        outlier_bits: weights that need more bits than this are summed apart, exactly.
    """

    scheme = "int8"
    converts_heads = False

    activations: str | None = None
    accumulate: str = "int32"
    spill: int = 256
    outlier_bits: int | None = None

    def __post_init__(self) -> None:
        _check_choice(self, "activations", (None, "group", "row", "int16"))
        _check_choice(self, "accumulate", ("int32", "int16"))
        _check_integer(self, "spill", 2)
        if self.spill % 2:
            raise ValueError(f"Int8Config: spill is {self.spill}, expected an even number")
        if self.outlier_bits is not None:
            _check_integer(self, "outlier_bits", 1, 8)
        if self.accumulate == "int16" and self.effective_activations != "row":
            raise ValueError(
                f"Int8Config: activations is {self.activations!r}, but int16 sums take only 'row'"
            )

    @property
    def effective_activations(self) -> str:
        """``activations``, with the default filled in."""
        return self.activations or ("row" if self.accumulate == "int16" else "group")

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"activations": self.effective_activations}


@dataclass(frozen=True, eq=False)
class SparseConfig(Config):
    """int8 weights of which only the blocks that are not zero are stored. It does not prune.

    Args:
        block: (outputs, inputs) of a block. 1x4 and 8x1 are the fast ones.
    """

    scheme = "sparse"
    converts_heads = False

    block: tuple[int, int] = (1, 4)

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", checked_block("SparseConfig", self.block))


@dataclass(frozen=True, eq=False)
class FloatConfig(Config):
    """Float weights, packed once, with float32 sums in a fixed order.

    Args:
        weight_dtype: how the weight is stored: float32, float16 or bfloat16.
    """

    scheme = "float"

    weight_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        _check_choice(self, "weight_dtype", (torch.float32, torch.float16, torch.bfloat16))

    def to_dict(self) -> dict[str, Any]:
        return {
            "scheme": self.scheme,
            "weight_dtype": str(self.weight_dtype).removeprefix("torch."),
        }


@dataclass(frozen=True, eq=False)
class TensorCoreConfig(Config):
    """The arithmetic of an NVIDIA GPU's matrix instruction.

    Args:
        gpu: V100, A100, A2, Ada, L40S, H100, H200 or B200.
        inputs: fp16, bf16, tf32, e4m3 or e5m2. fp8 rows are scaled to fill the format's range.
        accumulate: ``"fp32"`` or ``"fp16"``.
        promote: if not 0, restart the sum after this many inputs and add the parts in float32.
    """

    scheme = "tensor_core"

    gpu: str = "H100"
    inputs: str = "fp16"
    accumulate: str = "fp32"
    promote: int = 0

    def __post_init__(self) -> None:
        _check_integer(self, "promote", 0)
        empty = torch.empty(0, device="cpu")
        try:  # the operator holds the table of GPUs
            ops.tensor_core_matmul(empty, empty, **asdict(self))
        except RuntimeError as error:
            raise ValueError(f"TensorCoreConfig: {str(error).partition(': ')[2]}") from None

    @property
    def has_fp16_range(self) -> bool:
        return "fp16" in (self.inputs, self.accumulate)


def config_from_dict(options: dict[str, Any]) -> Config:
    """The inverse of `Config.to_dict`."""
    options = dict(options)
    scheme = options.pop("scheme")
    if "weight_dtype" in options:
        options["weight_dtype"] = getattr(torch, options["weight_dtype"])
    for config_type in Config.__subclasses__():
        if config_type.scheme == scheme:
            return config_type(**options)
    raise ValueError(f"the scheme {scheme!r} is unknown; it may be from a newer torch_fakelowp")
