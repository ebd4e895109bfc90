"""One drop-in ``nn.Linear`` for each scheme."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..schemes import (
    Config,
    FloatConfig,
    Fp16Config,
    Int4Config,
    Int8Config,
    SparseConfig,
    TensorCoreConfig,
)
from .epilogue import Epilogue
from .float_layers import (
    LinearReLU,
    is_dynamically_quantized,
    is_scripted_linear,
    is_transposed_linear,
    linear_from,
    read_linear,
)
from .packed import PackedModule, copy_of
from .product import PackedProduct

_PLAIN_FORWARDS = (nn.Linear.forward, LinearReLU.forward)


class PackedLinear(PackedProduct, nn.Linear):  # type: ignore[override]  # `weight` is a property
    """``nn.Linear``'s contract around a packed weight. A subclass serves one scheme."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        config: Config | None = None,
        relu: bool = False,
    ) -> None:
        parts = read_linear(nn.Linear(in_features, out_features, bias, device, dtype))
        self._set_up(replace(parts, epilogue=Epilogue(bool(relu))), config)

    @classmethod
    def from_float(cls, layer: nn.Module, config: Any = None, *, relu: bool = False) -> Any:
        """Packs an ``nn.Linear``, a Hugging Face ``Conv1D`` or a dynamically quantized ``Linear``.

        The result shares no tensor with ``layer``. That of a ``Conv1D`` is a ``Conv1D`` too.
        """
        if isinstance(layer, PackedModule):
            raise TypeError(f"layer is already a {type(layer).__name__}; call its to_float() first")
        parts, name = read_linear(layer), type(layer).__name__
        layer_type: type[PackedModule] = cls
        forwards: tuple[Any, ...] = _PLAIN_FORWARDS
        if is_transposed_linear(layer):
            from .conv1d import Conv1D, PackedConv1D

            layer_type, forwards = PackedConv1D, (Conv1D.forward,)
        is_own = getattr(layer.forward, "__func__", None) not in forwards
        if is_own and not (is_dynamically_quantized(layer) or is_scripted_linear(layer)):
            raise TypeError(
                f"this {name} has a forward of its own, which from_float would drop; call "
                "torch_fakelowp.convert(layer, config), which keeps a subclass's forward"
            )
        config = cls.config_type.default_for(parts.weight) if config is None else config
        cls.check_config(config)
        epilogue = Epilogue(relu=True) if relu or type(layer) is LinearReLU else parts.epilogue
        parts = replace(parts, bias=copy_of(parts.bias), epilogue=epilogue)
        self = layer_type.from_parts(parts, config).train(layer.training)
        if advice := self.advice():
            warnings.warn(f"the layer {advice}", stacklevel=2)
        return self

    def to_float(self) -> nn.Linear:
        """A plain ``nn.Linear`` with this layer's weight: no ReLU, and no subclass's forward."""
        weight = nn.Parameter(self.unpacked_weight())
        return linear_from(weight, copy_of(self.bias)).train(self.training)

    def reset_parameters(self) -> None:
        """Initializes the layer as a new ``nn.Linear`` would be."""
        if not self.packed.is_meta:
            fresh = nn.Linear(self.in_features, self.out_features, self.bias is not None, "cpu")
            self.load_entries(fresh.state_dict(), assign=False)


class Fp16Linear(PackedLinear):
    """A linear layer that computes what an fp16 accelerator would; see `Fp16Config`."""

    config_type = Fp16Config


class Int8Linear(PackedLinear):
    """A linear layer with int8 weights; see `Int8Config`."""

    config_type = Int8Config


class Int4Linear(PackedLinear):
    """A linear layer with 4-bit weights; see `Int4Config`."""

    config_type = Int4Config


class SparseLinear(PackedLinear):
    """A linear layer with block-sparse int8 weights; see `SparseConfig`."""

    config_type = SparseConfig


class FloatLinear(PackedLinear):
    """A linear layer with packed float weights; see `FloatConfig`."""

    config_type = FloatConfig


class TensorCoreLinear(PackedLinear):
    """A linear layer that computes what a GPU's tensor cores would; see `TensorCoreConfig`."""

    config_type = TensorCoreConfig


LAYER_TYPES = (Fp16Linear, Int8Linear, Int4Linear, SparseLinear, FloatLinear, TensorCoreLinear)


def layer_type_for(config: Config) -> type[PackedLinear]:
    for layer_type in LAYER_TYPES:
        if isinstance(config, layer_type.config_type):
            return layer_type
    names = ", ".join(layer_type.config_type.__name__ + "()" for layer_type in LAYER_TYPES)
    raise TypeError(f"config is {config!r}, expected one of {names}")
