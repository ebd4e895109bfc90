"""Proves what a module's ``forward`` does with its one input, by running it on a symbol.

The symbol is a tensor without values or a shape. It notes each function that is applied to it, and
gives up at any other question. So whatever the code decided, it decided by the module's attributes
alone, and it will do the same for every input until one of those changes.
"""

import inspect
import random
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ..conversion.kinds.conv import CONVOLUTIONS
from ..layers.packed import PackedModule
from ..layers.stand_ins import original_type
from ..layers.weight.functions import name_of
from .puppets import Puppets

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


def _is_leaf_type(cls: type) -> bool:
    return cls.__module__ in _LEAVES and cls is not nn.MultiheadAttention


def is_leaf(module: nn.Module) -> bool:
    """Whether a proof calls it as it is, without following its code."""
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
        name = name_of(func)
        symbol = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if name in ("ndim", "dim") and symbol.known_dimensions:
            return symbol.known_dimensions
        if name.strip("_") not in _FUNCTIONS:
            raise symbol.tracer.refuse(f"uses {name}")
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
        self.puppets = Puppets(self.symbol, self._call)
        self._refusal: str | None = None

    def refuse(self, reason: str) -> Unproven:
        """It is noted too, since the code that is being run may catch any exception."""
        self._refusal = self._refusal or reason
        return Unproven(reason)

    def follow(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        generators = _random_states()
        result = self.puppets.of(module).forward(*args, **kwargs)
        if _random_states() != generators:
            raise self.refuse("draws random numbers")
        if self._refusal:
            raise Unproven(self._refusal)
        return result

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
        raise self.refuse(f"passes on a {type(value).__name__} that is no part of the model")

    def record(
        self, call: Any, args: Any, kwargs: dict[str, Any], is_opaque: bool = False
    ) -> _Symbol:
        named = {name: self._meaning(value) for name, value in kwargs.items()}
        self.steps.append(Step(call, self._meaning(tuple(args)), named, is_opaque))
        return self.symbol(Slot(len(self.steps)))

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(module) is nn.Identity or type(module).__module__ == "torch.nn.modules.dropout":
            return args[0]
        if is_leaf(module):
            result = self.record(module, args, kwargs)
            if isinstance(module, CONVOLUTIONS):
                result.known_dimensions = len(module.kernel_size) + 2
            elif not isinstance(module, (nn.Flatten, nn.Unflatten, PackedModule)):
                result.known_dimensions = _most_dimensions(args, kwargs)
            return result
        count, refusal = len(self.steps), self._refusal
        try:
            return self.follow(module, *args, **kwargs)
        except Unproven:
            if not _returns_a_tensor(module):
                raise
        del self.steps[count:]
        self._refusal = refusal
        return self.record(module, args, kwargs, is_opaque=True)


def _random_states() -> tuple[Any, ...]:
    _, words, position, *_ = np.random.get_state()
    return random.getstate(), bytes(torch.get_rng_state().numpy()), np.array(words).data, position


def takes_one_tensor(module: nn.Module) -> bool:
    parameters = list(inspect.signature(module.forward).parameters.values())
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    is_plain = bool(parameters) and parameters[0].kind in positional
    return is_plain and all(other.default is not other.empty for other in parameters[1:])


def trace(module: nn.Module) -> list[Step]:
    """What the module does in eval mode, without gradients. The last step gives its result."""
    tracer = _Tracer()
    with torch.no_grad(), _disable_current_modes(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about symbols
        try:
            result = tracer.follow(module, tracer.symbol(Slot(0)))
        except Unproven:
            raise
        except Exception as error:  # any code may be run, and may raise anything at a symbol
            raise Unproven(f"raised {type(error).__name__} on a symbol") from None
    if not isinstance(result, _Symbol) or result.meaning != Slot(len(tracer.steps)):
        raise Unproven("returns something other than its last tensor")
    del result
    if tracer.puppets.have_changed() or any(held() is not None for held in tracer.results):
        raise Unproven("keeps something from one call to the next")
    return tracer.steps
