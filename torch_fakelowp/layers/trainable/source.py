"""The products and lookups of a trainable weight, with their gradients."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ...native.library import ops
from ...schemes import SparseConfig
from ..nested import is_nested
from ..weight.convolution import conv_settings
from ..weight.functions import is_tracing
from ..weight.spec import WeightSpec, in_layout
from . import gradients, zeros
from .gradients import with_weight_gradient


def has_values() -> bool:
    return not (is_tracing() or torch._C._are_functorch_transforms_active())


@dataclass(eq=False)
class Packer:
    """Packs one float weight, and keeps the result for as long as the values stay the same."""

    spec: WeightSpec
    is_table: bool = False  # its rows are looked up in packed form too
    _last: tuple[tuple[Any, ...], Tensor] | None = None

    def __reduce__(self) -> Any:
        return Packer, (self.spec, self.is_table)

    def pack(self, weight: Tensor) -> Tensor:
        """A write through ``.data`` leaves no trace on a tensor, so this checks the values."""
        if not has_values() or weight.is_meta:
            return self.spec.pack(weight)
        with _disable_current_modes():  # checkpointing expects the same calls when it recomputes
            state = ops._fingerprint(weight), weight.shape, weight.stride(), weight.dtype
            if (last := self._last) is None or last[0] != state:
                try:
                    last = self._last = state, self.spec.pack(weight)
                except RuntimeError as error:
                    raise RuntimeError(f"cannot pack layer {self.spec.name!r}: {error}") from None
        return last[1]


class TrainableSource:
    """Each use has the packed layer's bits, and passes its gradient on to the float weight."""

    def __init__(self, packer: Packer, weight: Tensor, trained: Tensor) -> None:
        """``trained`` is where gradients go: ``weight`` itself, or a cast or detached form."""
        self._packer, self._weight, self._trained = packer, weight, trained
        self.shape, self.layout = tuple(weight.shape), packer.spec.layout
        self._config = packer.spec.config

    def packed(self) -> Tensor:
        return self._packer.pack(self._weight.detach())

    def trained(self) -> Tensor:
        if not isinstance(self._config, SparseConfig):
            return self._trained
        return zeros.without_gradient_at_zeros(self._trained, self.layout, self._config.block)

    def values(self) -> Tensor:
        """Those that the packed form stands for."""
        values = in_layout(ops.unpack(self.packed()), list(self.shape), self.layout)
        return values.to(self._weight.dtype)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = self._config.multiply(x, self.packed(), bias)
        rule = gradients.of_linear if self.layout == "linear" else gradients.of_transposed_linear
        return with_weight_gradient(y, self.trained(), rule, x)

    def convolve(self, x: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        kernel_size, options = self.shape[2:], self._config.scheme_options()
        x, *settings = conv_settings(x, kernel_size, *args, **kwargs)
        y = ops.conv(x, self.packed(), bias, kernel_size, *settings, *options)
        rule = partial(gradients.of_convolution, self.shape, settings)
        return with_weight_gradient(y, self.trained(), rule, x)

    def look_up(self, func: Any, indices: Tensor, options: dict[str, Any]) -> Tensor | None:
        """A lookup is cheap, so the float one runs too, and gives its gradient with all options."""
        if func is F.embedding and self._packer.is_table and self.layout == "linear":
            y = ops.embedding(indices, self.packed(), self.shape[1])
        elif func is F.embedding_bag and self.layout == "bag":
            if is_nested(indices):
                raise TypeError("a trainable EmbeddingBag takes no nested input; pass its offsets")
            names = ("offsets", "mode", "per_sample_weights", "include_last_offset", "padding_idx")
            y = ops.embedding_bag(
                indices, self.packed(), self.shape[1], *[options[n] for n in names]
            )
            if options["per_sample_weights"] is not None:  # y has their gradient already
                options = options | {"per_sample_weights": options["per_sample_weights"].detach()}
        else:
            return None
        plain = func(indices, self.trained(), **options)
        return with_weight_gradient(y.to(plain.dtype), plain, gradients.unchanged)
