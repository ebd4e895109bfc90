"""One drop-in ``nn.Linear`` for each scheme."""

import torch
from torch import Tensor

from ..native import shapes  # noqa: F401  (registers them)
from ..native.description import describe
from ..native.library import ops
from ..schemes.configs import (
    Config,
    FloatConfig,
    Fp16Config,
    Int8Config,
    SparseConfig,
    TensorCoreConfig,
)
from .float_layers import PlainWeight
from .packed_linear import PackedLinear


class Fp16Linear(PackedLinear):
    """A linear layer that computes what an fp16 accelerator would; see `Fp16Config`."""

    config_type = Fp16Config

    def _read_config(self, config: Fp16Config) -> None:
        self.accumulate = config.accumulate
        self.chunk = config.chunk
        self.bias_first = config.bias_first

    @staticmethod
    def _pack(source: PlainWeight, config: Fp16Config) -> Tensor:
        return ops.fp16_pack(source.float_weight(), clamp=config.clamp)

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

    @staticmethod
    def _pack(source: PlainWeight, config: Int8Config) -> Tensor:
        return ops.int8_pack(
            source.weight, source.scale, source.zero_point, outlier_bits=config.outlier_bits
        )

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

    @staticmethod
    def _pack(source: PlainWeight, config: SparseConfig) -> Tensor:
        return ops.sparse_pack(source.weight, source.scale, source.zero_point, block=config.block)

    def _advice(self) -> str | None:
        header = None if self.packed.is_meta else describe(self.packed)
        # Around half, the two layers are equally fast.
        if header is None or (header.kept_blocks or 0) <= 0.55 * (header.blocks or 0):
            return None
        return "is mostly dense, and will be slower than under Int8Config; see prune()"

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.sparse_linear(input, self.packed, self.bias, relu=self.relu)


class FloatLinear(PackedLinear):
    """A linear layer with packed float weights; see `FloatConfig`."""

    config_type = FloatConfig

    @staticmethod
    def _pack(source: PlainWeight, config: FloatConfig) -> Tensor:
        return ops.float_pack(source.float_weight(), dtype=config.weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.float_linear(input, self.packed, self.bias, relu=self.relu)


class TensorCoreLinear(PackedLinear):
    """A linear layer that computes what a GPU's tensor cores would; see `TensorCoreConfig`."""

    config_type = TensorCoreConfig

    def _read_config(self, config: TensorCoreConfig) -> None:
        self.gpu = config.gpu
        self.accumulate = config.accumulate
        self.promote = config.promote

    @staticmethod
    def _pack(source: PlainWeight, config: TensorCoreConfig) -> Tensor:
        return ops.tensor_core_pack(source.float_weight(), inputs=config.inputs)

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
