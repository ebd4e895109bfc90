"""Proves what a module's ``forward`` does with its one input, by running it on a symbol.

The symbol is a tensor without values or a shape. It notes each function that is applied to it, and
gives up at any other question. So whatever the code decided, it decided by the module's attributes
alone, and it will do the same for every input until one of those changes. The code runs on puppets:
copies of the modules, so that it cannot change the real ones.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..conversion.kinds.conv import CONVOLUTIONS
from ..layers.packed import PackedModule
from ..layers.stand_ins import original_type

# These return one tensor, whichever way their operands are laid out. The first kind gives it as
# many dimensions as the operand with the most.
_KEEPING_DIMENSIONS = frozenset(
    """
    add sub mul div neg clamp rsqrt softmax batch_norm layer_norm group_norm dropout relu relu6
    leaky_relu elu hardtanh hardswish hardsigmoid silu gelu mish sigmoid tanh softplus cat concat
    permute transpose expand_as contiguous clone pad max_pool2d avg_pool2d adaptive_avg_pool2d
    interpolate
    """.split()
)
_FUNCTIONS = _KEEPING_DIMENSIONS.union("mean sum amax flatten reshape squeeze unsqueeze".split())
# Families of torch.nn, by their files. Their modules return one tensor too.
_LEAVES = frozenset(
    f"torch.nn.modules.{name}"
    for name in """
    activation batchnorm channelshuffle conv dropout flatten instancenorm linear normalization
    padding pixelshuffle pooling upsampling
    """.split()
)
_BOOKKEEPING = frozenset(vars(nn.Module()))


class Unproven(Exception):
    """Its argument says why, as words that can follow "its forward"."""


@dataclass(frozen=True)
class Slot:
    """The input if ``index`` is 0, and otherwise the result of step ``index - 1``."""

    index: int


@dataclass(frozen=True)
class Step:
    call: Callable[..., Tensor]  # a function or a module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_opaque: bool = False  # a module whose code was not followed


def attributes_of(module: nn.Module) -> list[str]:
    """The names of those that a proof may rest on."""
    return [
        "training",
        *(name for name in vars(module) if name not in _BOOKKEEPING and name != "_verdict"),
    ]


def _is_leaf_type(cls: type) -> bool:
    return cls.__module__ in _LEAVES and cls is not nn.MultiheadAttention


def _is_leaf(module: nn.Module) -> bool:
    if isinstance(module, PackedModule):
        return type(module).forward.__module__.startswith("torch_fakelowp.")
    return _is_leaf_type(original_type(module)) and not getattr(module, "return_indices", False)


def _returns_a_tensor(module: nn.Module) -> bool:
    promised = inspect.signature(module.forward).return_annotation
    is_layer = isinstance(module, (*CONVOLUTIONS, nn.modules.batchnorm._NormBase))
    return is_layer or promised in (Tensor, "Tensor", "torch.Tensor")


class _Symbol(Tensor):
    tracer: "_Tracer"
    meaning: Slot | Tensor
    known_dimensions: int | None  # timm's batch norm asks for them

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        symbol = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if name in ("ndim", "dim") and symbol.known_dimensions:
            return symbol.known_dimensions
        if name.strip("_") not in _FUNCTIONS:
            raise Unproven(f"uses {name}")
        result = symbol.tracer.record(func, args, kwargs)
        if name.strip("_") in _KEEPING_DIMENSIONS:
            result.known_dimensions = _most_dimensions(args, kwargs)
        return result


def _most_dimensions(*arguments: Any) -> int | None:
    counts = [leaf.known_dimensions for leaf in tree_leaves(arguments) if isinstance(leaf, _Symbol)]
    return None if None in counts else max(filter(None, counts), default=None)


class _Tracer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.results: list[weakref.ref[Tensor]] = []
        self._puppets: dict[nn.Module, tuple[nn.Module, list[Any]]] = {}

    def symbol(self, meaning: Slot | Tensor) -> _Symbol:
        symbol = torch.empty(0, device="meta").as_subclass(_Symbol)
        symbol.tracer, symbol.meaning, symbol.known_dimensions = self, meaning, None
        if isinstance(meaning, Slot):
            self.results.append(weakref.ref(symbol))
        else:
            symbol.known_dimensions = meaning.dim()
        return symbol

    def _meaning(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._meaning, value))
        if isinstance(value, _Symbol):
            return value.meaning
        if value is None or isinstance(value, (int, float, str, torch.dtype, torch.Size)):
            return value
        raise Unproven(f"passes on a {type(value).__name__} that is no part of the model")

    def record(
        self, call: Any, args: Any, kwargs: dict[str, Any], is_opaque: bool = False
    ) -> _Symbol:
        named = {name: self._meaning(value) for name, value in kwargs.items()}
        self.steps.append(Step(call, self._meaning(tuple(args)), named, is_opaque))
        return self.symbol(Slot(len(self.steps)))

    def puppet(self, module: nn.Module) -> Any:
        if module in self._puppets:
            return self._puppets[module][0]

        def stand_in(value: Any) -> Any:
            if isinstance(value, nn.Module):
                return self.puppet(value)
            if isinstance(value, Tensor):
                return self.symbol(value)
            return copy.copy(value) if type(value) in (list, dict, set) else value

        puppet = object.__new__(type(module))
        vars(puppet).update(
            vars(module), _compiled_call_impl=None, _call_impl=partial(self._call, module)
        )
        vars(puppet).update(
            {name: stand_in(vars(module)[name]) for name in attributes_of(module)}, training=False
        )
        self._puppets[module] = puppet, []
        for registry in ("_parameters", "_buffers", "_modules"):
            vars(puppet)[registry] = {
                name: stand_in(value) for name, value in vars(module)[registry].items()
            }
        self._puppets[module] = puppet, _state_of(puppet)
        return puppet

    def has_changed_a_puppet(self) -> bool:
        pairs = ((_state_of(puppet), before) for puppet, before in self._puppets.values())
        return any(
            len(now) != len(before) or not all(map(is_, now, before)) for now, before in pairs
        )

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(module) is nn.Identity or type(module).__module__ == "torch.nn.modules.dropout":
            return args[0]
        if _is_leaf(module):
            result = self.record(module, args, kwargs)
            if isinstance(module, CONVOLUTIONS):
                result.known_dimensions = len(module.kernel_size) + 2
            elif not isinstance(module, (nn.Flatten, nn.Unflatten, PackedModule)):
                result.known_dimensions = _most_dimensions(args, kwargs)
            return result
        count = len(self.steps)
        try:
            return self.puppet(module).forward(*args, **kwargs)
        except Unproven:
            if not _returns_a_tensor(module):
                raise
        del self.steps[count:]
        return self.record(module, args, kwargs, is_opaque=True)


def _state_of(puppet: nn.Module) -> list[Any]:
    state = list(vars(puppet).values())
    for value in state[:]:
        if type(value) in (list, dict, set):
            state += value.values() if isinstance(value, dict) else value
    return state


def takes_one_tensor(module: nn.Module) -> bool:
    first, *others = [*inspect.signature(module.forward).parameters.values(), None]
    is_plain = first is not None and first.kind in (
        first.POSITIONAL_ONLY,
        first.POSITIONAL_OR_KEYWORD,
    )
    return is_plain and all(other.default is not other.empty for other in others if other)


def trace(module: nn.Module) -> list[Step]:
    """What the module does in eval mode, without gradients. The last step gives its result."""
    tracer = _Tracer()
    with torch.no_grad(), _disable_current_modes():
        try:
            result = tracer.puppet(module).forward(tracer.symbol(Slot(0)))
        except Unproven:
            raise
        except Exception as error:  # any code may be run, and may raise anything at a symbol
            raise Unproven(f"raised {type(error).__name__} on a symbol") from None
    if not isinstance(result, _Symbol) or result.meaning != Slot(len(tracer.steps)):
        raise Unproven("returns something other than its last tensor")
    del result
    if tracer.has_changed_a_puppet() or any(held() is not None for held in tracer.results):
        raise Unproven("keeps something from one call to the next")
    return tracer.steps
