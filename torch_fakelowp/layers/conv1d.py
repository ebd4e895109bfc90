"""Hugging Face's ``Conv1D``, a linear layer whose weight has a column for each output.

Libraries such as peft tell which way round a weight is by its layer's class. So ours is a
``Conv1D`` too, and no ``nn.Linear``. Importing this imports transformers.
"""

from torch import nn
from transformers.pytorch_utils import Conv1D

from .packed import copy_of
from .product import PackedProduct

__all__ = ["Conv1D", "PackedConv1D"]


class PackedConv1D(PackedProduct, Conv1D):  # type: ignore[misc]
    _layout = "transposed"
    __jit_unused_properties__ = [*PackedProduct.__jit_unused_properties__, "nf", "nx"]  # noqa: RUF012
    __repr__ = nn.Module.__repr__

    nf = property(lambda self: self.out_features)
    nx = property(lambda self: self.in_features)

    def weight_shape(self) -> list[int]:
        return [self.in_features, self.out_features]

    def to_float(self) -> Conv1D:
        """A plain ``Conv1D`` with this layer's weight, and no ReLU."""
        layer = Conv1D.__new__(Conv1D)
        nn.Module.__init__(layer)
        layer.nf, layer.nx = self.nf, self.nx
        layer.weight, layer.bias = nn.Parameter(self.unpacked_weight()), copy_of(self.bias)
        return layer.train(self.training)
