"""Stand-ins for torch's norms, functions and patch convolution, whose last bits vary by CPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.nested import is_nested, map_rows
from ..layers.stand_ins import StandIn

EXACT = "exact"
_MOST_IMAGE_CHANNELS = 4


class NormOperands(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    center: bool


class ExactNorm(StandIn):
    _role = EXACT

    def _operands(self) -> NormOperands:
        raise NotImplementedError


class ExactFunction(StandIn):
    _role = EXACT

    def _function(self) -> str:
        """Its name for ``apply_function``."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this form)
            if is_nested(input):
                return map_rows(self.forward, input)
        return torch.ops.fakelowp.apply_function(input, self._function())


class ExactLayerNorm(ExactNorm, nn.LayerNorm):
    _original_type = nn.LayerNorm

    def _operands(self) -> NormOperands:
        return NormOperands(self.weight, self.bias, self.eps, True)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_nested(input):
                return map_rows(self.forward, input)
        if self.weight is None:
            torch._assert(input.size(-1) == self.normalized_shape[0], "the norm has another width")
        return torch.ops.fakelowp.norm(input, self.weight, self.bias, float(self.eps), True)


class ExactRMSNorm(ExactNorm, nn.RMSNorm):
    _original_type = nn.RMSNorm

    def _epsilon(self) -> float:
        eps = self.eps
        return 2.0**-23 if eps is None else float(eps)

    def _operands(self) -> NormOperands:
        return NormOperands(self.weight, None, self._epsilon(), False)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_nested(x):
                return map_rows(self.forward, x)
        if self.weight is None:
            torch._assert(x.size(-1) == self.normalized_shape[0], "the norm has another width")
        return torch.ops.fakelowp.norm(x, self.weight, None, self._epsilon(), False)


class ExactGELU(ExactFunction, nn.GELU):
    _original_type = nn.GELU

    def _function(self) -> str:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"


class ExactSiLU(ExactFunction, nn.SiLU):
    _original_type = nn.SiLU

    def _function(self) -> str:
        return "silu"


class ExactTanh(ExactFunction, nn.Tanh):
    _original_type = nn.Tanh

    def _function(self) -> str:
        return "tanh"


class ExactPatchConv2d(StandIn, nn.Conv2d):
    """A vision transformer's first layer. Its patches do not overlap, so it is one product."""

    _role = EXACT
    _original_type = nn.Conv2d

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if torch.is_autocast_enabled("cpu"):
                return self._conv_forward(input, self.weight, self.bias)
        if torch.jit.is_tracing() or not torch.is_grad_enabled():
            return self._multiply(input, self.weight, self.bias)
        # Our operator has no gradient, so torch's convolution lends its own.
        plain = self._conv_forward(input, self.weight, self.bias)
        return self._multiply(input, self.weight, self.bias).detach() + (plain - plain.detach())

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        torch._assert(x.size(-3) == self.in_channels, "the image has the wrong number of channels")
        height, width = self.kernel_size
        # (..., rows of patches, columns of patches, channel, height, width)
        patches = x.unfold(-2, height, height).unfold(-2, width, width).movedim(-5, -3)
        rows = patches.flatten(-3).flatten(0, -2)
        y = torch.ops.fakelowp.float_matmul(rows, weight.flatten(1).t(), bias)
        return y.unflatten(0, patches.shape[:-3]).movedim(-1, -3).contiguous()


def _cuts_image_into_patches(conv: Any) -> bool:
    is_plain = (conv.padding, conv.dilation, conv.groups) == ((0, 0), (1, 1), 1)
    is_first = conv.in_channels <= _MOST_IMAGE_CHANNELS
    return is_plain and is_first and conv.kernel_size == conv.stride != (1, 1)


def _has_one_axis(norm: Any) -> bool:
    return len(norm.normalized_shape) == 1


# Each stand-in, and whether it fits a module of its original type.
_STAND_INS: dict[type[StandIn], Callable[[Any], bool]] = {
    ExactLayerNorm: _has_one_axis,
    ExactRMSNorm: _has_one_axis,
    ExactGELU: lambda _: True,
    ExactSiLU: lambda silu: not silu.inplace,
    ExactTanh: lambda _: True,
    ExactPatchConv2d: _cuts_image_into_patches,
}


def find_for_torch(module: nn.Module) -> type[StandIn] | None:
    fitting = (
        s for s, fits in _STAND_INS.items() if type(module) is s._original_type and fits(module)
    )
    return next(fitting, None)
