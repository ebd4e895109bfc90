"""One drop-in ``nn.Linear`` for each scheme."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..schemes import Config, FloatConfig, Fp16Config, Int8Config, SparseConfig, TensorCoreConfig
from .epilogue import Epilogue
from .float_layers import linear_from, read_linear
from .packed import PackedModule, copy_of

Layer = TypeVar("Layer", bound="PackedLinear")


class PackedLinear(PackedModule, nn.Linear):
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
        epilogue = Epilogue(relu=True) if relu else parts.epilogue
        parts = replace(parts, bias=copy_of(parts.bias), epilogue=epilogue)
        self = cls.from_parts(parts, config).train(layer.training)
        if advice := self.advice():
            warnings.warn(f"the layer {advice}", stacklevel=2)
        return self

    def to_float(self) -> nn.Linear:
        """An ``nn.Linear`` with the weight that this layer stands for, and without any ReLU."""
        weight = nn.Parameter(self.unpacked_weight())
        return linear_from(weight, copy_of(self.bias)).train(self.training)

    def reset_parameters(self) -> None:
        """Initializes the layer as a new ``nn.Linear`` would be."""
        if not self.packed.is_meta:
            fresh = nn.Linear(self.in_features, self.out_features, self.bias is not None, "cpu")
            self.load_state_dict(fresh.state_dict())

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}" + (", relu=True" * self.relu)


class Fp16Linear(PackedLinear):
    """A linear layer that computes what an fp16 accelerator would; see `Fp16Config`."""

    config_type = Fp16Config

    def _read_config(self, config: Fp16Config) -> None:
        self.accumulate = config.accumulate
        self.chunk = config.chunk
        self.bias_first = config.bias_first

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.fp16_linear(
            input,
            self.packed,
            self.bias,
            accumulate=self.accumulate,
            chunk=self.chunk,
            bias_first=self.bias_first,
            relu=self.relu,
        )


class Int8Linear(PackedLinear):
    """A linear layer with int8 weights; see `Int8Config`."""

    config_type = Int8Config

    def _read_config(self, config: Int8Config) -> None:
        self.activations = config.effective_activations
        self.accumulate = config.accumulate
        self.spill = config.spill

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.int8_linear(
            input,
            self.packed,
            self.bias,
            activations=self.activations,
            accumulate=self.accumulate,
            spill=self.spill,
            relu=self.relu,
        )


class SparseLinear(PackedLinear):
    """A linear layer with block-sparse int8 weights; see `SparseConfig`."""

    config_type = SparseConfig

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.sparse_linear(input, self.packed, self.bias, relu=self.relu)


class FloatLinear(PackedLinear):
    """A linear layer with packed float weights; see `FloatConfig`."""

    config_type = FloatConfig

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.float_linear(input, self.packed, self.bias, relu=self.relu)


class TensorCoreLinear(PackedLinear):
    """A linear layer that computes what a GPU's tensor cores would; see `TensorCoreConfig`."""

    config_type = TensorCoreConfig

    def _read_config(self, config: TensorCoreConfig) -> None:
        self.gpu = config.gpu
        self.accumulate = config.accumulate
        self.promote = config.promote

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.tensor_core_linear(
            input,
            self.packed,
            self.bias,
            gpu=self.gpu,
            accumulate=self.accumulate,
            promote=self.promote,
            relu=self.relu,
        )


LAYER_TYPES = (Fp16Linear, Int8Linear, SparseLinear, FloatLinear, TensorCoreLinear)


def layer_type_for(config: Config) -> type[PackedLinear]:
    for layer_type in LAYER_TYPES:
        if isinstance(config, layer_type.config_type):
            return layer_type
    names = ", ".join(layer_type.config_type.__name__ + "()" for layer_type in LAYER_TYPES)
    raise TypeError(f"config is {config!r}, expected one of {names}")
