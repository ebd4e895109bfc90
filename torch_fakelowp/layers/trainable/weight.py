"""What a ``forward`` gets for the ``.weight`` of a trainable layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..traced_weight import (
    CASTS,
    METADATA,
    WRITES,
    TracedWeight,
    compiled_only_inline,
    name_of,
    traced_weight,
)
from ..weight_products import Convolve, Multiply, packed_product
from .gradients import unchanged, with_weight_gradient
from .source import TrainableSource

_OF_THE_PARAMETER = ("grad", "is_leaf", "register_hook")
_VIEWS = frozenset(
    """
    data detach contiguous t T mT transpose swapaxes permute movedim view view_as reshape flatten
    unflatten squeeze unsqueeze expand expand_as narrow select chunk split unbind __getitem__
    """.split()
)


def _look_up(func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor | None:
    table: Any = args[1] if len(args) == 2 else None
    if isinstance(table, TrainableWeight) and table._is_whole():
        lookup = table.as_source().lookup_for(func)
    elif isinstance(table, TracedTrainableWeight) and not table.transposed:
        lookup = table.source.lookup_for(func)
    else:
        return None
    return None if lookup is None else lookup(*args, **kwargs)


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape, strides, tensor.storage_offset()


class TrainableWeight(Tensor):
    """A view of the float weight, so autograd and writes treat it as that.

    But a product with the whole of it is the scheme's, and any other read gets the values that the
    packed form stands for. Both are as for a frozen layer's `PackedWeight`.
    """

    source: TrainableSource
    plain: Tensor  # the same view, as an ordinary tensor

    @classmethod
    def of(cls, source: TrainableSource, plain: Tensor) -> "TrainableWeight":
        weight = plain.as_subclass(cls)
        weight.source, weight.plain = source, plain
        return weight

    def _is_whole(self, transposed: bool = False) -> bool:
        whole = self.source.trained
        return _form_of(self.plain) == _form_of(whole.mT if transposed else whole)

    def as_source(self, transposed: bool = False) -> TrainableSource:
        """For a whole weight. The gradient goes to this very view, which may be detached."""
        return TrainableSource(self.source.layer, self.plain.mT if transposed else self.plain)

    def multiplier(self, transposed: bool) -> Multiply | None:
        return self.as_source(transposed).multiplier() if self._is_whole(transposed) else None

    def convolver(self) -> Convolve | None:
        return self.as_source().convolver() if self._is_whole() else None

    def _within(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of values in the whole weight's layout, and this view of it."""
        whole, view = self.source.trained, self.plain
        copy = values.new_empty_strided(whole.shape, whole.stride()).copy_(values)
        offset = view.storage_offset() - whole.storage_offset()
        return copy, copy.as_strided(view.shape, view.stride(), offset)

    def _read(self) -> Tensor:
        return with_weight_gradient(self._within(self.source.values())[1], self.plain, unchanged)

    def _assign(self, values: Tensor) -> None:
        if isinstance(values, TrainableWeight):
            if values.plain.is_set_to(self.plain):
                return  # the last step of `weight.data += change`
            values = values._read()
        whole, view = self._within(self.source.values())
        view.copy_(values.detach())
        self.source.write(whole)

    def _derived(self, result: Tensor) -> Tensor | None:
        """``result`` as a weight, if it is a view of this one or this one in another type."""
        layer, whole = self.source.layer, self.source.trained
        if result.dtype == whole.dtype and torch._C._is_alias_of(result, whole):  # type: ignore[attr-defined]
            return self.of(self.source, result)
        if result.dtype != whole.dtype and result.is_floating_point() and result.is_cpu:
            for transposed in (False, True):
                if self._is_whole(transposed) and result.shape == self.plain.shape:
                    return self.of(
                        TrainableSource(layer, result.mT if transposed else result), result
                    )
        return None

    @classmethod
    @compiled_only_inline
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        for serve in (packed_product, _look_up):
            if (result := serve(func, args, kwargs)) is not None:
                return result
        plain_args, plain_kwargs = tree_map_only(cls, lambda w: w.plain, (args, kwargs))
        own = args[0] if args and isinstance(args[0], cls) else None
        if own is not None and name in _OF_THE_PARAMETER:
            leaf = own.plain if own.plain.is_leaf else own.source.layer._parameters["weight"]
            return func(leaf, *args[1:], **kwargs)
        if own is not None and (name == "copy_" or func == Tensor.data.__set__):  # type: ignore[attr-defined]
            own._assign(args[1])
            return own
        if name in METADATA or (name in WRITES and (own is not None or not args)):
            result = func(*plain_args, **plain_kwargs)
            return own if own is not None and result is own.plain else result
        if own is not None and (name in _VIEWS or name in CASTS):
            results = tree_map_only(Tensor, own._derived, func(*plain_args, **plain_kwargs))
            if all(result is not None for result in tree_leaves(results)):
                return results
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs))
        return func(*args, **kwargs)


class TracedTrainableWeight(TracedWeight):
    """For tracers and torch.func, whose tensors cannot become a subclass."""

    source: TrainableSource

    @classmethod
    def _use_otherwise(cls, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if (result := _look_up(func, args, kwargs)) is not None:
            return result
        if name in WRITES and len(args) > 0 and isinstance(args[0], cls):
            raise RuntimeError(f"cannot trace {name}, which writes to a trainable layer's weight")
        return cls._with_values(func, args, kwargs)

    @classmethod
    def _detached(cls, weight: Any) -> Any:
        source = TrainableSource(weight.source.layer, weight.source.trained.detach())
        return traced_weight(source, weight.dtype, weight.transposed, cls)
