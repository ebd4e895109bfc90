"""The ``.weight`` of a packed layer: a tensor that holds no values, and gets them when it must.

A product with it runs the layer's operator. Any other read unpacks it, and a write packs it again.
A view of it is another `PackedWeight` with other strides, so that writing to a slice works too.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .weight_products import Convolve, Multiply, packed_product
from .weight_sources import CastSource, WeightSource

FROZEN = (
    "the weight of a torch_fakelowp layer is packed, and cannot get a gradient. Convert the "
    "float model, or torch_fakelowp.to_float(model), with trainable=True, or train an adapter"
)
_CASTS = (Tensor.to, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.type_as)
_LAYER_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _takes_only_the_form(name: str) -> bool:
    """Whether the function, such as ``zeros_like``, ignores its argument's values."""
    return name.endswith("_like") or name.startswith("new_")


class PackedWeight(Tensor):
    source: WeightSource

    @staticmethod
    def __new__(cls: Any, source: WeightSource, form: Tensor | None = None) -> "PackedWeight":
        """``form`` gives the shape, strides and offset of a view."""
        shape, strides, offset = source.shape, None, None
        if form is not None:
            shape, strides, offset = form.shape, form.stride(), form.storage_offset()
        with torch.inference_mode(False):  # the same object may be used in and out of that mode
            self: PackedWeight = Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=source.dtype, device=source.device
            )
        self.source = source
        return self

    def __init__(self, source: WeightSource, form: Tensor | None = None) -> None:
        pass

    def _within(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _meta(self) -> Tensor:
        return self._within(torch.empty(self.source.shape, dtype=self.dtype, device="meta"))

    def _read(self) -> Tensor:
        return self._within(self.source.read())

    def unpacked(self) -> Tensor:
        """The values as a plain tensor, without the warning of a read."""
        return self._within(self.source.values())

    def is_whole(self, transposed: bool = False) -> bool:
        whole = torch.empty(self.source.shape, device="meta")
        whole = whole.mT if transposed else whole
        return (self.shape, self.stride()) == (whole.shape, whole.stride())

    def multiplier(self, transposed: bool) -> Multiply | None:
        return self.source.multiplier() if self.is_whole(transposed) else None

    def convolver(self) -> Convolve | None:
        return self.source.convolver() if self.is_whole() else None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Products are caught here, above autograd, so that the operator's own gradient is used."""
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if (product := packed_product(func, args, kwargs)) is not None:
                return product
            if (
                func in _CASTS
                and isinstance(args[0], cls)
                and (cast := args[0]._cast(func, args[1:], kwargs)) is not None
            ):
                return cast
            return func(*args, **kwargs)

    def _cast(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
        """Keeps ``F.linear(x, weight.to(x.dtype))`` on the layer's operator."""
        like = func(
            torch.empty((1,) * self.dim(), dtype=self.dtype, device=self.device), *args, **kwargs
        )
        if (
            like.dtype == self.dtype
            or like.dtype not in _LAYER_DTYPES
            or like.device != self.device
        ):
            return None
        return PackedWeight(CastSource(self.source, like.dtype), self._meta())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Everything else arrives here, where a schema tells views and writes from reads."""
        kwargs = kwargs or {}
        # In inference mode, calls such as `to` come whole, and may or may not return a view.
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if (product := packed_product(func, args, kwargs)) is not None:
            return product  # from inside one of torch's own functions
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"cannot use {func} on a packed weight; assign a new weight instead")
        if func._schema.is_mutable:
            return _write(func, args, kwargs)
        if func.is_view and func is not torch.ops.aten.view.dtype:
            forms = func(args[0]._meta(), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda form: cls(args[0].source, form), forms)
        get = cls._blank if _takes_only_the_form(func.__name__.partition(".")[0]) else cls._read
        args, kwargs = tree_map_only(cls, get, (args, kwargs))
        return func(*args, **kwargs)

    def _blank(self) -> Tensor:
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values, PackedWeight):
            if values.source is self.source and values.is_whole():
                return  # the last step of `weight.data += change`
            values = values.unpacked()
        if not self.is_whole() or values.shape != self.shape:
            raise RuntimeError(
                f"the data of a packed weight must keep its shape {tuple(self.source.shape)}; "
                "assign to the layer's weight instead"
            )
        self.source = self.source.replace(values.detach())

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            raise RuntimeError(FROZEN)
        return self

    def data_ptr(self) -> int:
        """Good only for telling which weights are tied."""
        return self.source.address() + int(self.storage_offset()) * self.element_size()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False  # a write could not reach the layer
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unpacked().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.unpacked(), {})


def _targets_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that this call of an operator changes."""
    return tree_leaves(_targets_of(func, args, kwargs)) if func._schema.is_mutable else []


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an in-place operator on unpacked values, and packs the weights that it wrote to."""
    written = [w for w in written_by(func, args, kwargs) if isinstance(w, PackedWeight)]
    wholes = {weight.source: weight.source.values_to_change() for weight in written}

    def plain(weight: PackedWeight) -> Tensor:
        return weight._within(wholes[weight.source]) if weight.source in wholes else weight._read()

    plain_args, plain_kwargs = tree_map_only(PackedWeight, plain, (args, kwargs))
    func(*plain_args, **plain_kwargs)
    for source, whole in wholes.items():
        source.write(whole)
    targets, returned = _targets_of(func, args, kwargs), len(func._schema.returns)
    return None if returned == 0 else targets[0] if returned == 1 else tuple(targets[:returned])
