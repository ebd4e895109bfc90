"""The ``.weight`` of a packed layer while a model is being compiled, exported or traced.

Tracers cannot see through a `PackedWeight`. They can follow this simpler stand-in, which puts the
same operators into the graph.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from .weight import PackedWeight
from .weight_products import Convolve, Multiply, packed_product
from .weight_sources import WeightSource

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
_TRANSPOSES = ("T", "mT", "t")
CASTS = ("to", "float", "half", "bfloat16", "type_as")
WRITES = (
    *"__set__ __setitem__ __iadd__ __isub__ __imul__ __itruediv__".split(),
    *(
        name
        for name in {*dir(Tensor), *dir(torch), *dir(torch.nn.init)}
        if re.search("[^_]_$", name)
    ),
)


Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_only_inline(function: Function) -> Function:
    """After a graph break, torch.compile would compile it by itself. It does not look at a tensor's
    attributes then, and so would reuse one layer's graph for the next."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def name_of(func: Any) -> str:
    """Of a function, or of the property that it reads."""
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name == "__get__" else name


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


class TracedWeight(Tensor):
    source: WeightSource
    transposed: bool

    def multiplier(self, transposed: bool) -> Multiply | None:
        return self.source.multiplier() if transposed == self.transposed else None

    def convolver(self) -> Convolve | None:
        return self.source.convolver()

    def _oriented(self, whole: Tensor) -> Tensor:
        return (whole.t() if self.transposed else whole).to(self.dtype)

    @classmethod
    @compiled_only_inline
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if (product := packed_product(func, args, kwargs)) is not None:
            return product
        is_ours = len(args) > 0 and isinstance(args[0], cls)
        if name in METADATA or (name in CASTS and not is_ours):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if is_ours and name in ("data", "detach", "contiguous"):
            return args[0] if name == "contiguous" else cls._detached(args[0])
        if is_ours and name in _TRANSPOSES and len(args[0].source.shape) == 2:
            return traced_weight(args[0].source, args[0].dtype, not args[0].transposed, cls)
        if is_ours and name in CASTS:
            like = func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs)
            return traced_weight(args[0].source, like.dtype, args[0].transposed, cls)
        return cls._use_otherwise(func, name, args, kwargs)

    @classmethod
    def _detached(cls, weight: Any) -> Any:
        return weight

    @classmethod
    def _use_otherwise(cls, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not is_tracing():
            return _outside_the_graph(func, args, kwargs)
        if name in WRITES:
            raise RuntimeError(f"cannot trace {name}, which writes to a packed weight")
        return cls._with_values(func, args, kwargs)

    @classmethod
    def _with_values(cls, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(cls, lambda w: w._oriented(w.source.read()), (args, kwargs))
        return func(*args, **kwargs)


@torch._disable_dynamo
def _outside_the_graph(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Breaks torch.compile's graph, so that reads and writes behave as they do without it."""
    args, kwargs = tree_map_only(
        TracedWeight, lambda w: w._oriented(PackedWeight(w.source)), (args, kwargs)
    )
    return func(*args, **kwargs)


def traced_weight(
    source: WeightSource,
    dtype: torch.dtype,
    transposed: bool = False,
    cls: type[TracedWeight] = TracedWeight,
) -> Tensor:
    def blank() -> TracedWeight:
        nan = torch.full((), torch.nan, dtype=dtype, device=source.device)
        return nan.expand(source.shape[::-1] if transposed else source.shape).as_subclass(cls)

    if torch.compiler.is_dynamo_compiling():
        weight = blank()
    else:
        with _disable_current_modes():  # export's fake tensors cannot become a subclass
            weight = blank()
    weight.source, weight.transposed = source, transposed
    return weight
