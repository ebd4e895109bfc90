"""The stand-ins that release 0.2 gave torch's norms, functions and global average."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..layers.nested import is_nested, map_rows
from ..layers.stand_ins import StandIn

EXACT = "exact"


class ExactNorm(StandIn):
    _role = EXACT


class ExactFunction(StandIn):
    _role = EXACT

    def _function(self) -> str:
        """Its name for ``apply_function``."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_function(input)

    def _apply_function(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only this form)
            if is_nested(input):
                return map_rows(self._apply_function, input)
        return torch.ops.fakelowp.apply_function(input, self._function())


class ExactLayerNorm(ExactNorm, nn.LayerNorm):
    _original_type = nn.LayerNorm

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_nested(input):
                return map_rows(self.forward, input)
        if self.weight is None:
            torch._assert(input.size(-1) == self.normalized_shape[0], "the norm has another width")
        return torch.ops.fakelowp.norm(input, self.weight, self.bias, float(self.eps), True)


class ExactRMSNorm(ExactNorm, nn.RMSNorm):
    _original_type = nn.RMSNorm

    def _epsilon(self, like: Tensor) -> float:
        eps = self.eps
        if eps is not None:
            return float(eps)
        return 2.0**-52 if like.dtype == torch.float64 else 2.0**-23

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if is_nested(x):
                return map_rows(self.forward, x)
        if self.weight is None:
            torch._assert(x.size(-1) == self.normalized_shape[0], "the norm has another width")
        return torch.ops.fakelowp.norm(x, self.weight, None, self._epsilon(x), False)


class ExactGELU(ExactFunction, nn.GELU):
    _original_type = nn.GELU

    def _function(self) -> str:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu"


class ExactSiLU(ExactFunction, nn.SiLU):
    _original_type = nn.SiLU

    def _function(self) -> str:
        return "silu"

    def forward(self, input: Tensor) -> Tensor:
        if self.inplace:  # the gradient needs the input, which is about to be lost
            return input.copy_(
                self._apply_function(input.clone() if input.requires_grad else input)
            )
        return self._apply_function(input)


class ExactTanh(ExactFunction, nn.Tanh):
    _original_type = nn.Tanh

    def _function(self) -> str:
        return "tanh"

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if type(input) is Tensor and not input.is_floating_point():
                return torch.tanh(input)  # the only one of these functions that takes integers
        return self._apply_function(input)


class ExactBatchNorm(StandIn):
    """With stored statistics. A batch's own are torch's to compute."""

    _role = EXACT
    # TorchScript has no `super`, and knows a method by its function's name.
    _torch_forward = FunctionType(
        _BatchNorm.forward.__code__, _BatchNorm.forward.__globals__, "_torch_forward"
    )

    def forward(self: Any, input: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        if self.training or mean is None or variance is None:
            return self._torch_forward(input)
        self._check_input_dim(input)
        return torch.ops.fakelowp.batch_norm(
            input, mean, variance, self.weight, self.bias, float(self.eps)
        )


class ExactBatchNorm1d(ExactBatchNorm, nn.BatchNorm1d):
    _original_type = nn.BatchNorm1d


class ExactBatchNorm2d(ExactBatchNorm, nn.BatchNorm2d):
    _original_type = nn.BatchNorm2d


class ExactBatchNorm3d(ExactBatchNorm, nn.BatchNorm3d):
    _original_type = nn.BatchNorm3d


class ExactGlobalAverage(StandIn, nn.AdaptiveAvgPool2d):
    _role = EXACT
    _original_type = nn.AdaptiveAvgPool2d

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if not _is_global(self):  # output_size may have changed
                return F.adaptive_avg_pool2d(input, self.output_size)
        return torch.ops.fakelowp.average_pixels(input)


def _is_global(pool: Any) -> bool:
    return pool.output_size in (1, (1, 1), [1, 1])


def _has_statistics(norm: Any) -> bool:
    return norm.running_mean is not None


def _has_one_axis(norm: Any) -> bool:
    return len(norm.normalized_shape) == 1


# Each stand-in, and whether it fits a module of its original type.
_STAND_INS: dict[type[StandIn], Callable[[Any], bool]] = {
    ExactLayerNorm: _has_one_axis,
    ExactRMSNorm: _has_one_axis,
    ExactGELU: lambda _: True,
    ExactSiLU: lambda _: True,
    ExactTanh: lambda _: True,
    ExactBatchNorm1d: _has_statistics,
    ExactBatchNorm2d: _has_statistics,
    ExactBatchNorm3d: _has_statistics,
    ExactGlobalAverage: _is_global,
}


def find_for_torch(module: nn.Module) -> type[StandIn] | None:
    fitting = (
        s for s, fits in _STAND_INS.items() if type(module) is s._original_type and fits(module)
    )
    return next(fitting, None)
