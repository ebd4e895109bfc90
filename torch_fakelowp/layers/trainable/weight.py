"""The parameter of a trainable layer, and its views.

It holds the float values, which is what optimizers, initializers and files get. Where it meets the
model's data it stands for its packed form instead, as a frozen layer's `PackedWeight` does.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ...exactness.compiling import compiled_only_inline
from ..weight.functions import CASTS, METADATA, WHOLE_VIEWS, WRITES, name_of
from ..weight.products import packed_product
from .gradients import unchanged, with_weight_gradient
from .source import Packer, TrainableSource, has_values

_VIEWS = WHOLE_VIEWS | frozenset(
    """
    swapaxes permute movedim view view_as unflatten squeeze unsqueeze expand expand_as narrow select
    chunk split unbind __getitem__
    """.split()
)
_MAY_COPY = frozenset("contiguous reshape flatten".split())
# Their operands may have any shapes, and no optimizer uses them on a weight.
_PRODUCTS = frozenset(
    """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm baddbmm einsum tensordot conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d multi_head_attention_forward
    """.split()
)

# A function, its further arguments, and which of its results was taken, if it has several.
Step = tuple[Any, Any, Any, int | None]
_PARAMETERS_OWN = dict.fromkeys(("packer", "whole", "plain")) | {
    "steps": (),
    "is_copy": False,
    "_is_param": True,
}


class TrainableWeight(Tensor):
    packer: Packer
    # A view has the whole weight and itself as plain tensors, and the steps that lead from the one
    # to the other. The parameter has None for both. torch.compile would not see defaults here.
    whole: Tensor | None
    plain: Tensor | None
    steps: tuple[Step, ...]
    is_copy: bool  # its strides then do not show where its values came from

    @classmethod
    def adopt(cls, parameter: Any, packer: Packer) -> None:
        """The parameter stays the same object, so that an optimizer goes on training it."""
        parameter.__class__ = cls
        vars(parameter).update(_PARAMETERS_OWN, packer=packer)

    def release(self) -> None:
        for name in _PARAMETERS_OWN:
            delattr(self, name)
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    @classmethod
    def around(cls, packer: Packer, plain: Tensor) -> "TrainableWeight":
        """For a weight that is not the layer's own parameter, such as a part of its host's."""
        if torch.compiler.is_dynamo_compiling() or has_values():
            weight = plain.view_as(plain).as_subclass(cls)
        else:  # The tensors of torch.export and torch.func cannot become a subclass.
            with _disable_current_modes():
                weight = torch.empty(0).as_subclass(cls)
        weight.packer, weight.whole, weight.plain = packer, plain, plain
        weight.steps, weight.is_copy = (), False
        return weight

    def _plain(self) -> Tensor:
        """Only for use while subclasses are switched off."""
        return self if self.plain is None else self.plain

    def _whole(self) -> Tensor:
        return self if self.whole is None else self.whole

    def _operand(self, transposed: bool) -> TrainableSource | None:
        whole, plain = self._whole(), self._plain()
        if self.is_copy or plain.dim() != whole.dim() or (transposed and plain.dim() != 2):
            return None
        plain = plain.t() if transposed else plain
        is_whole = _geometry_of(plain) == _geometry_of(whole)
        return TrainableSource(self.packer, whole, plain) if is_whole else None

    def _could_be_changed_by(self, shape: torch.Size) -> bool:
        own = self._plain().shape
        if len(own) > self._whole().dim() and own[0] == 1:  # it was given a batch's dimension
            return len(shape) == 0
        pairs = zip(shape[::-1], own[::-1], strict=False)
        return len(shape) <= len(own) and all(size in (1, ours) for size, ours in pairs)

    def _rounded(self) -> Tensor:
        values = TrainableSource(self.packer, self._whole(), self._whole()).values()
        for func, args, kwargs, index in self.steps:
            values = func(values, *args, **kwargs)
            values = values if index is None else values[index]
        return with_weight_gradient(values, self._plain(), unchanged)

    def _derived(self, result: Tensor, step: Step, may_be_copy: bool) -> Tensor:
        if not result.is_floating_point() or result.device != self._plain().device:
            return result
        if result is self._plain():
            return self
        view = self.around(self.packer, result)
        view.whole, view.steps = self._whole(), (*self.steps, step)
        view.is_copy = self.is_copy or may_be_copy
        return view

    @classmethod
    @compiled_only_inline
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _call(func, name_of(func), args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._as_ordinary())

    def _as_ordinary(self) -> Tensor:
        if self.plain is not None:
            return self.plain
        with torch._C.DisableTorchFunctionSubclass():
            parameter = nn.Parameter(self.detach(), self.requires_grad)
        vars(parameter).update({k: v for k, v in vars(self).items() if k not in _PARAMETERS_OWN})
        return parameter

    # A copy is an ordinary tensor. The copy of a layer adopts its parameter again.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._as_ordinary(), {})


def _geometry_of(tensor: Tensor) -> tuple[Any, ...]:
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tuple(tensor.shape), strides


def _meets_data(args: Any) -> bool:
    """A step, a mask or a scale broadcasts to the weight's shape, and a batch does not."""
    others = [x for x in args if isinstance(x, Tensor) and not isinstance(x, TrainableWeight)]
    shapes = [x.shape for x in others if x.is_floating_point()]
    weights = [x for x in args if isinstance(x, TrainableWeight)]
    return not all(weight._could_be_changed_by(shape) for shape in shapes for weight in weights)


@compiled_only_inline
def _call(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if (product := packed_product(func, args, kwargs)) is not None:
        return product
    if func in (F.embedding, F.embedding_bag) and isinstance(args[1], TrainableWeight):
        table = args[1]._operand(False)
        if table is not None and (rows := table.look_up(func, args[0], kwargs)) is not None:
            return rows
    own = args[0] if args and isinstance(args[0], TrainableWeight) else None
    is_derived = own is not None and (name in _VIEWS or name in _MAY_COPY or name in CASTS)
    is_float = is_derived or name in METADATA or (own is not None and name in WRITES)
    if name in _PRODUCTS or (not is_float and name not in CASTS and _meets_data(args)):
        args, kwargs = tree_map_only(TrainableWeight, TrainableWeight._rounded, (args, kwargs))
        return func(*args, **kwargs)
    args, kwargs = tree_map_only(TrainableWeight, TrainableWeight._plain, (args, kwargs))
    result = func(*args, **kwargs)
    if own is None or not is_derived:
        is_private = own is not None and (own.is_copy or own._plain().dtype != own._whole().dtype)
        # After a write to a copy, the steps no longer lead to its values.
        return own if own is not None and result is args[0] and not is_private else result
    may_be_copy = name in _MAY_COPY and not args[0].is_contiguous()
    may_be_copy = may_be_copy or (name == "__getitem__" and isinstance(args[1], (Tensor, list)))
    if isinstance(result, Tensor):
        return own._derived(result, (func, args[1:], kwargs, None), may_be_copy)
    return tuple(
        own._derived(part, (func, args[1:], kwargs, index), may_be_copy)
        for index, part in enumerate(result)
    )
