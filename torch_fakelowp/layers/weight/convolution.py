"""Turns the arguments of ``F.conv2d`` and its like into those of our operator."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor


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
