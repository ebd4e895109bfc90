"""The ``.weight`` of a packed layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ADVICE = (
    "the weight of a torch_fakelowp layer is packed, and only its shape, dtype and device can be "
    "read. Call the layer; or use layer.to_float() for the values, and load_state_dict to change "
    "them; or leave this layer out with convert(..., exclude=[name])"
)

# Properties and functions that never look at the values.
_METADATA = frozenset(
    """
    shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn is_leaf names
    is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_quantized is_nested is_mkldnn _version _base
    size dim ndimension numel nelement element_size stride storage_offset is_contiguous get_device
    is_floating_point is_complex is_conj is_neg is_inference _is_view __len__ __dir__
    untyped_storage
    new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like full_like
    """.split()
)
_TAKES_OTHERS_TYPE = frozenset({"to", "type_as"})


class OpaqueWeight(Tensor):
    """Answers questions about a weight, takes no memory, and refuses to be computed with.

    TorchScript drops the subclass and sees the tensor under it, which is all NaN.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        assigns = name == "__set__"
        if assigns or name == "__get__":
            descriptor = func.__self__  # type: ignore[attr-defined]
            name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        freezes = name.startswith("requires_grad") and [*args[1:], *(kwargs or {}).values()] == [
            False
        ]
        if freezes or (name in ("data", "detach") and not assigns):
            return args[0]
        lends_type = name in _TAKES_OTHERS_TYPE and not isinstance(args[0], cls)
        if assigns or not (name in _METADATA or lends_type):
            raise RuntimeError(f"cannot use {name} on this weight: {ADVICE}")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OpaqueWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return opaque_weight, (tuple(self.shape), self.dtype, self.device)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return opaque_weight(self.shape, self.dtype, self.device)


def opaque_weight(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    nan = torch.full((), torch.nan, dtype=dtype, device=device)
    return nan.expand(shape).as_subclass(OpaqueWeight)
