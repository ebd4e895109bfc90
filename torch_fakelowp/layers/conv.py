"""Drop-in convolutions. Each is a linear layer on patches, whose channels come last."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..schemes import PlainWeight
from .packed import PackedModule

# Rotation pads a pixel to this many channels, so with fewer it takes the whole patch instead.
_LEAST_ROTATED_CHANNELS = 32


def plain_kernel(weight: Tensor) -> PlainWeight:
    """A row for each output: all the channels of the first tap, then those of the second."""
    # Rotating by taps gives a whole image one scale. In sound, that would drown the quiet parts.
    is_by_taps = weight.dim() > 3 and weight.shape[1] >= _LEAST_ROTATED_CHANNELS
    taps = weight.shape[2:].numel() if is_by_taps else 1
    return PlainWeight(weight.detach().movedim(1, -1).flatten(1), taps=taps)


def pad_as_named(
    x: Tensor, name: str, kernel_size: list[int], dilation: list[int]
) -> tuple[Tensor, list[int]]:
    """x, and the padding for both sides. Where "same" needs one more at the end, x gets that."""
    totals = [(size - 1) * dilation[i] * int(name == "same") for i, size in enumerate(kernel_size)]
    extras: list[int] = []
    for total in totals:
        extras = [0, total % 2] + extras  # noqa: RUF005  (TorchScript cannot unpack a list)
    return F.pad(x, extras) if sum(extras) > 0 else x, [total // 2 for total in totals]


def conv_settings(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Tensor, list[int], list[int], list[int], int]:
    """x and the last arguments of ``F.conv2d`` or its like, as the operator takes them."""

    def for_each_axis(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * len(kernel_size) if len(values) == 1 else values

    stride, dilation = for_each_axis(stride), for_each_axis(dilation)
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or max(stride) > 1):
            raise ValueError(
                f"padding is {padding!r}, expected 'valid', or 'same' with a stride of 1"
            )
        x, padding = pad_as_named(x, padding, list(kernel_size), dilation)
    return x, stride, for_each_axis(padding), dilation, groups


class PackedConv(PackedModule):
    float_type: ClassVar[type[nn.Module]]

    def __setattr__(self, name: str, value: Any) -> None:
        """torch's convolutions also run with one number here, which stands for every axis."""
        if name in ("stride", "padding", "dilation") and isinstance(value, int):
            value = (value,) * len(self.weight_shape()[2:])
        super().__setattr__(name, value)

    def forward(self: Any, input: Tensor) -> Tensor:
        kernel_size, dilation = list(self.kernel_size), list(self.dilation)
        if self.padding_mode != "zeros":
            x = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = [0] * len(kernel_size)
        elif isinstance(self.padding, str):
            x, padding = pad_as_named(input, self.padding, kernel_size, dilation)
        else:
            x, padding = input, list(self.padding)
        return self._call_operator(x, self.bias, list(self.stride), padding, dilation, self.groups)

    def _call_operator(
        self: Any,
        x: Tensor,
        bias: Tensor | None,
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        groups: int,
    ) -> Tensor:
        is_one_image = x.dim() == len(self.kernel_size) + 1
        y = torch.ops.fakelowp.conv(
            x.unsqueeze(0) if is_one_image else x,
            self.packed,
            bias,
            self.kernel_size,
            stride,
            padding,
            dilation,
            groups,
            *self._scheme_options,
        )
        return y.squeeze(0).contiguous() if is_one_image else y

    def convolve(
        self: Any, x: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """``F.conv2d`` or its like, with this layer's weight and arithmetic."""
        x, *settings = conv_settings(x, self.kernel_size, *args, **kwargs)
        return self._call_operator(x, bias, *settings)

    def weight_shape(self: Any) -> list[int]:
        channels = self.in_features
        for size in self.kernel_size:
            channels = channels // size
        return [self.out_features, channels] + list(self.kernel_size)  # noqa: RUF005

    def _from_matrix(self, matrix: Tensor) -> Tensor:
        shape = self.weight_shape()
        return matrix.unflatten(1, shape[2:] + shape[1:2]).movedim(-1, 1).contiguous()

    def plain(self: Any, weight: Tensor) -> PlainWeight:
        if weight.shape[2:] != tuple(self.kernel_size):
            raise ValueError(
                f"the weight has shape {tuple(weight.shape)}, but kernel_size is {self.kernel_size}"
            )
        return plain_kernel(weight)

    def reset_parameters(self) -> None:
        """Initializes the layer as a new float one would be."""
        if not self.packed.is_meta:
            outputs, channels, *kernel_size = self.weight_shape()
            fresh: Any = self.float_type(channels, outputs, kernel_size, device="cpu")
            self.write_weight(fresh.weight)
            if self.bias is not None:
                self.load_entries({"bias": fresh.bias}, assign=False)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, config={self.config}"


class PackedConv1d(PackedConv, nn.Conv1d):  # type: ignore[override, misc]  # `weight` is a property
    float_type = nn.Conv1d


class PackedConv2d(PackedConv, nn.Conv2d):  # type: ignore[override, misc]
    float_type = nn.Conv2d


class PackedConv3d(PackedConv, nn.Conv3d):  # type: ignore[override, misc]
    float_type = nn.Conv3d


CONV_TYPES = (PackedConv1d, PackedConv2d, PackedConv3d)
