"""The products and lookups of a trainable layer, with their gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...native.library import ops
from ..conv import conv_settings
from ..float_layers import is_transposed_linear
from ..nested import is_nested, map_rows
from ..weight_products import Convolve, Multiply
from ..weight_sources import WeightSource
from . import gradients
from .gradients import with_weight_gradient


class TrainableSource(WeightSource):
    """Each use has the packed layer's bits, and passes its gradient on to the float weight."""

    def __init__(self, layer: Any, trained: Tensor) -> None:
        """``trained`` is the float weight with its outputs first, as gradients are to reach it."""
        super().__init__(tuple(trained.shape), trained.dtype, trained.device)
        self.layer, self.trained = layer, trained

    def values(self) -> Tensor:
        matrix = ops.unpack(self.layer._packed())
        if isinstance(self.layer, nn.modules.conv._ConvNd):
            outputs, channels, *kernel_size = self.shape
            matrix = matrix.view(outputs, *kernel_size, channels).movedim(-1, 1)
        return matrix.reshape(self.shape).to(self.layer._owner().dtype).to(self.dtype).contiguous()

    def read(self) -> Tensor:
        return with_weight_gradient(self.values(), self.trained, gradients.unchanged)

    def write(self, values: Tensor) -> None:
        """A value that was read and not changed must not replace the finer one behind it."""
        weight = self.layer._by_output().detach()
        weight.copy_(weight.where(values == self.values(), values.detach()))

    def multiplier(self) -> Multiply | None:
        is_matrix = len(self.shape) == 2 and not isinstance(self.layer, nn.EmbeddingBag)
        return self._multiply if is_matrix else None

    def convolver(self) -> Convolve | None:
        return self._convolve if isinstance(self.layer, nn.modules.conv._ConvNd) else None

    def lookup_for(self, func: Callable[..., Any]) -> Callable[..., Tensor] | None:
        if isinstance(self.layer, nn.EmbeddingBag):
            return self._pool if func is F.embedding_bag else None
        return (
            self._look_up if func is F.embedding and isinstance(self.layer, nn.Embedding) else None
        )

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if is_nested(x):
            return map_rows(partial(self._multiply, bias=bias), x)
        layer = self.layer
        y = layer.config.multiply(x, layer._packed(), bias)
        rule = (
            gradients.of_transposed_linear if is_transposed_linear(layer) else gradients.of_linear
        )
        return with_weight_gradient(y, self.trained, rule, x)

    def _convolve(self, x: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        layer, kernel_size = self.layer, self.shape[2:]
        if x.dim() == len(kernel_size) + 1:
            return self._convolve(x[None], bias, *args, **kwargs)[0].contiguous()
        x, *settings = conv_settings(x, kernel_size, *args, **kwargs)
        y = ops.conv(x, layer._packed(), bias, kernel_size, *settings, *layer._scheme_options)
        rule = partial(gradients.of_convolution, self.shape, settings)
        return with_weight_gradient(y, self.trained, rule, x)

    # A lookup is cheap, so the float one runs too, and gives its gradient with all its options.

    def _look_up(self, indices: Tensor, _weight: Tensor, **options: Any) -> Tensor:
        y = ops.embedding(indices, self.layer._packed(), self.shape[1]).to(self.dtype)
        plain = F.embedding(indices, self.trained, **options)
        return with_weight_gradient(y, plain, gradients.unchanged)

    def _pool(self, indices: Tensor, _weight: Tensor, **options: Any) -> Tensor:
        if is_nested(indices):
            raise TypeError("a trainable EmbeddingBag takes no nested input; pass its offsets")
        names = ("offsets", "mode", "per_sample_weights", "include_last_offset", "padding_idx")
        table = self.layer._packed(), self.shape[1]
        y = ops.embedding_bag(indices, *table, *[options[name] for name in names]).to(self.dtype)
        if options["per_sample_weights"] is not None:  # y has their gradient already
            options["per_sample_weights"] = options["per_sample_weights"].detach()
        plain = F.embedding_bag(indices, self.trained, **options)
        return with_weight_gradient(y, plain, gradients.unchanged)
