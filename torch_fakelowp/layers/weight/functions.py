"""Sorts torch's functions by what they do with a weight, for code that sees only their names."""

import re
from typing import Any

import torch

# Properties and functions that never look at the values.
METADATA = frozenset(
    """
    shape dtype device layout ndim itemsize nbytes requires_grad grad grad_fn is_leaf names
    is_cpu is_cuda is_xpu is_mps is_meta is_sparse is_quantized is_nested is_mkldnn _version _base
    size dim ndimension numel nelement element_size stride storage_offset is_contiguous get_device
    is_floating_point is_complex is_conj is_neg is_inference _is_view __len__ __dir__
    untyped_storage
    new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like full_like
    """.split()
)
CASTS = frozenset("to float half bfloat16 type_as".split())
# Views that keep all of a weight, and at most turn it round.
WHOLE_VIEWS = frozenset("data detach t T mT transpose".split())
WRITES = frozenset("__set__ __setitem__ __iadd__ __isub__ __imul__ __itruediv__".split()) | {
    name
    for name in {*dir(torch.Tensor), *dir(torch), *dir(torch.nn.init)}
    if re.search("[^_]_$", name)
}


def name_of(func: Any) -> str:
    """Of a function, or of the property that it reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def targets_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that this call of an operator writes to. One may be a list of tensors."""
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
