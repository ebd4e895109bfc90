"""The gradient of a weight, as if packing it had changed nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from ..experts import rows_by_slot

# From the result's gradient and the saved inputs, the weight's gradient.
Rule = Callable[..., Tensor]


class _WeightGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor, weight: Tensor, rule: Rule, *inputs: Tensor) -> Tensor:
        return y.detach()  # autograd would refuse to let anyone change y itself in place

    @staticmethod
    def setup_context(context: Any, arguments: Any, output: Tensor) -> None:
        _, _, context.rule, *inputs = arguments
        context.save_for_backward(*inputs)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return grad, context.rule(wide, *inputs), None, *[None] * len(inputs)


def with_weight_gradient(y: Tensor, weight: Tensor, rule: Rule, *inputs: Tensor) -> Tensor:
    """y, which keeps the gradients that it has. A TorchScript trace could not hold the new one."""
    if not (weight.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing():
        return y
    return _WeightGradient.apply(y, weight, rule, *inputs)


def unchanged(grad: Tensor) -> Tensor:
    return grad


def of_linear(grad: Tensor, x: Tensor) -> Tensor:
    rows = x.shape[:-1].numel()
    return grad.reshape(rows, grad.shape[-1]).mT @ x.reshape(rows, x.shape[-1]).to(grad.dtype)


def of_transposed_linear(grad: Tensor, x: Tensor) -> Tensor:
    """For a weight with a column for each output."""
    return of_linear(x.to(grad.dtype), grad)


def of_convolution(shape: tuple[int, ...], settings: Any, grad: Tensor, x: Tensor) -> Tensor:
    """``settings`` are the stride, padding, dilation and groups."""
    rule: Any = (conv1d_weight, conv2d_weight, conv3d_weight)[len(shape) - 3]
    return rule(x.to(grad.dtype), shape, grad, *settings)


def of_experts(count: int, grad: Tensor, x: Tensor, experts: Tensor) -> Tensor:
    rows = rows_by_slot(x, experts)
    return torch.stack([of_linear(grad[experts == i], rows[experts == i]) for i in range(count)])
