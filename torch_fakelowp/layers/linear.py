"""One drop-in ``nn.Linear`` for each scheme."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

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
from .float_layers import LinearReLU, linear_from, read_linear
from .loading import ROW_FOR_EACH_OUTPUT
from .nested import is_nested, map_rows
from .packed import PackedModule, copy_of

Layer = TypeVar("Layer", bound="PackedLinear")
_PLAIN_FORWARDS = (nn.Linear.forward, LinearReLU.forward)


class PackedLinear(PackedModule, nn.Linear):  # type: ignore[override]  # `weight` is a property
    """``nn.Linear``'s contract around a packed weight. A subclass calls one scheme's operator."""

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
    def from_float(
        cls: type[Layer], layer: nn.Module, config: Config | None = None, *, relu: bool = False
    ) -> Layer:
        """Packs an ``nn.Linear``, a Hugging Face ``Conv1D`` or a dynamically quantized ``Linear``.

        The result shares no tensor with ``layer``.
        """
        if isinstance(layer, PackedLinear):
            raise TypeError(f"layer is already a {type(layer).__name__}; call its to_float() first")
        parts = read_linear(layer)
        has_relu = relu or type(layer) is LinearReLU
        if isinstance(layer, nn.Linear) and type(layer).forward not in _PLAIN_FORWARDS:
            message = f"from_float drops the forward of {type(layer).__name__}; convert keeps it"
            warnings.warn(message, stacklevel=2)
        epilogue = Epilogue(relu=True) if has_relu else parts.epilogue
        parts = replace(parts, bias=copy_of(parts.bias), epilogue=epilogue)
        self = cls.from_parts(parts, config).train(layer.training)
        if advice := self.advice():
            warnings.warn(f"the layer {advice}", stacklevel=2)
        return self

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this form)
            if is_nested(input):
                return map_rows(partial(self._call_operator, bias=self.bias, relu=self.relu), input)
        return self._call_operator(input, self.bias, self.relu)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Through the layer's own attributes, which is quicker than asking the config."""
        call = partial(self._call_operator, bias=bias, relu=False)
        return map_rows(call, x) if is_nested(x) else call(x)

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        raise NotImplementedError

    def to_float(self) -> nn.Linear:
        """A plain ``nn.Linear`` with this layer's weight: no ReLU, and no subclass's forward."""
        weight = nn.Parameter(self.unpacked_weight())
        layer = linear_from(weight, copy_of(self.bias)).train(self.training)
        if self._loads_transposed:
            layer._version = ROW_FOR_EACH_OUTPUT
        return layer

    def reset_parameters(self) -> None:
        """Initializes the layer as a new ``nn.Linear`` would be."""
        if not self.packed.is_meta:
            fresh = nn.Linear(self.in_features, self.out_features, self.bias is not None, "cpu")
            self.write_weight(fresh.weight)
            if self.bias is not None:
                self.load_entries({"bias": fresh.bias}, assign=False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}" + (", relu=True" * self.relu)


class Fp16Linear(PackedLinear):
    """A linear layer that computes what an fp16 accelerator would; see `Fp16Config`."""

    config_type = Fp16Config

    def _call_options(self) -> dict[str, Any]:
        return super()._call_options() | self.config.operator_options()

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return torch.ops.fakelowp.fp16_linear(
            x,
            self.packed,
            bias,
            accumulate=self.accumulate,
            chunk=self.chunk,
            bias_first=self.bias_first,
            relu=relu,
        )


class Int8Linear(PackedLinear):
    """A linear layer with int8 weights; see `Int8Config`."""

    config_type = Int8Config

    def _call_options(self) -> dict[str, Any]:
        # TorchScript needs these three even in a rotated layer, whose operator takes none.
        config: Any = self.config
        return super()._call_options() | {
            "activations": config.effective_activations,
            "accumulate": config.accumulate,
            "spill": config.spill,
            "_is_rotated": config.rotate,
        }

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        if self._is_rotated:
            return torch.ops.fakelowp.rotated_int8_linear(x, self.packed, bias, relu=relu)
        return torch.ops.fakelowp.int8_linear(
            x,
            self.packed,
            bias,
            activations=self.activations,
            accumulate=self.accumulate,
            spill=self.spill,
            relu=relu,
        )


class Int4Linear(PackedLinear):
    """A linear layer with 4-bit weights; see `Int4Config`."""

    config_type = Int4Config

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return torch.ops.fakelowp.int4_linear(x, self.packed, bias, relu=relu)


class SparseLinear(PackedLinear):
    """A linear layer with block-sparse int8 weights; see `SparseConfig`."""

    config_type = SparseConfig

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return torch.ops.fakelowp.sparse_linear(x, self.packed, bias, relu=relu)


class FloatLinear(PackedLinear):
    """A linear layer with packed float weights; see `FloatConfig`."""

    config_type = FloatConfig

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return torch.ops.fakelowp.float_linear(x, self.packed, bias, relu=relu)


class TensorCoreLinear(PackedLinear):
    """A linear layer that computes what a GPU's tensor cores would; see `TensorCoreConfig`."""

    config_type = TensorCoreConfig

    def _call_options(self) -> dict[str, Any]:
        return super()._call_options() | self.config.operator_options()

    def _call_operator(self, x: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        return torch.ops.fakelowp.tensor_core_linear(
            x,
            self.packed,
            bias,
            gpu=self.gpu,
            accumulate=self.accumulate,
            promote=self.promote,
            relu=relu,
        )


LAYER_TYPES = (Fp16Linear, Int8Linear, Int4Linear, SparseLinear, FloatLinear, TensorCoreLinear)


def layer_type_for(config: Config) -> type[PackedLinear]:
    for layer_type in LAYER_TYPES:
        if isinstance(config, layer_type.config_type):
            return layer_type
    names = ", ".join(layer_type.config_type.__name__ + "()" for layer_type in LAYER_TYPES)
    raise TypeError(f"config is {config!r}, expected one of {names}")
