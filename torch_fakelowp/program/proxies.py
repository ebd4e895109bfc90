"""The tensors and sizes that a model's code sees while it is traced.

Each has its real value inside, so the traced call is a real call with a real result. Whatever the
code finds out about one, by comparing or converting it, becomes a guard. A proxy that outlives its
trace goes on as its value.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import numbers
from .graph import Untraceable, Value
from .numbers import Guards, Number, example_of


class _SymNode:
    """The interface through which torch's C++ code computes with a symbolic number.

    A condition is a function, which adds its guards only if that code wants the answer.
    """

    def __init__(self, guards: Guards, value: Any) -> None:
        self.guards, self.value = guards, value

    def _new(self, value: Any) -> "_SymNode":
        return _SymNode(self.guards, value)

    def _answer(self, *_: Any) -> Any:
        return self.value() if callable(self.value) else self.guards.value_of(self.value)

    def _no(self, *_: Any) -> bool:
        return False

    def _unknown(self) -> None:
        return None

    guard_int = guard_float = guard_bool = int_ = bool_ = _answer
    expect_true = guard_size_oblivious = guard_or_false = guard_or_true = _answer
    is_nested_int = is_constant = statically_known_true = _no
    maybe_as_int = constant_int = constant_bool = nested_int = _unknown
    wrap_int = wrap_float = wrap_bool = _new

    def is_int(self) -> bool:
        return type(example_of(self.value)) is int

    def is_float(self) -> bool:
        return type(example_of(self.value)) is float

    def is_bool(self) -> bool:
        return not self.is_int() and not self.is_float()

    def has_hint(self) -> bool:
        return True

    def clone(self) -> "_SymNode":
        return self

    def str(self) -> Any:
        return f"{example_of(self.value)}"

    def neg(self) -> "_SymNode":
        return self._new(-self.value)

    def sym_not(self) -> "_SymNode":
        return self._new(lambda: not self._answer())

    def sym_and(self, other: "_SymNode") -> "_SymNode":
        return self._new(lambda: self._answer() and other._answer())

    def sym_or(self, other: "_SymNode") -> "_SymNode":
        return self._new(lambda: self._answer() or other._answer())


_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": numbers.floordiv,
    "mod": lambda a, b: a - numbers.floordiv(a, b) * b,
    "truediv": numbers.truediv,
    "sym_max": numbers.maximum,
    "sym_min": lambda a, b: -numbers.maximum(-a, -b),
}
_COMPARISONS: dict[str, Callable[[Guards, Any, Any], bool]] = {
    "eq": Guards.is_equal,
    "ne": lambda guards, a, b: not guards.is_equal(a, b),
    "lt": Guards.is_less,
    "gt": lambda guards, a, b: guards.is_less(b, a),
    "le": Guards.is_at_most,
    "ge": lambda guards, a, b: guards.is_at_most(b, a),
}
# These need the number's value.
_UNARY: list[Any] = [
    int,
    float,
    hash,
    repr,
    str,
    format,
    abs,
    round,
    math.trunc,
    operator.index,
    operator.pos,
    operator.invert,
]
_BINARY: list[Any] = [
    pow,
    divmod,
    operator.lshift,
    operator.rshift,
    operator.and_,
    operator.or_,
    operator.xor,
]


class _Proxy:
    """Python's operators on a symbolic number. Any that is not defined below takes its value."""

    node: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance(size, int)`` takes the branch that it takes outside a trace."""
        return type(self.node.value.example)

    def __getattr__(self, name: str) -> Any:
        getattr(self.node.value.example, name)  # a mere look for an attribute needs no guard
        return getattr(self.node._answer(), name)

    def __bool__(self) -> bool:
        return not self.node.guards.is_equal(self.node.value, 0)

    def __neg__(self) -> Any:
        return proxy_for(self.node.guards, -self.node.value)

    def __floor__(self) -> Any:
        return proxy_for(self.node.guards, numbers.floor(self.node.value))

    def __ceil__(self) -> Any:
        return proxy_for(self.node.guards, -numbers.floor(-self.node.value))

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.node._answer(),)


class IntProxy(_Proxy, torch.SymInt):
    pass


class FloatProxy(_Proxy, torch.SymFloat):
    pass


def proxy_for(guards: Guards, number: Any) -> Any:
    if not isinstance(number, Number):
        return number
    return (FloatProxy if isinstance(number.example, float) else IntProxy)(_SymNode(guards, number))


def number_in(x: Any) -> Any:
    """Anything but a symbolic number comes back as it is."""
    is_symbolic = isinstance(x, (torch.SymInt, torch.SymFloat)) and isinstance(x.node, _SymNode)
    return x.node.value if is_symbolic else x


def _by_value(compute: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: _Proxy, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        values = [x if number_in(x) is x else x.node._answer() for x in (self, *others)]
        return compute(*values[:: -1 if is_reflected else 1])

    return method


def _symbolic(name: str, compute: Callable[..., Any], is_reflected: bool = False) -> Any:
    """``compute`` gets the guards and the two numbers."""
    served = {int} if name in ("floordiv", "mod") else {int, float}

    def method(self: _Proxy, other: Any) -> Any:
        a, b, guards = self.node.value, number_in(other), self.node.guards
        if not {type(example_of(a)), type(example_of(b))} <= served:
            return _by_value(getattr(operator, name), is_reflected)(self, other)
        return proxy_for(guards, compute(guards, *((b, a) if is_reflected else (a, b))))

    return method


def _define_operators() -> None:
    methods = {f.__name__: _by_value(f) for f in _UNARY}
    for f in _BINARY:
        name = f.__name__.rstrip("_")
        methods |= {name: _by_value(f), f"r{name}": _by_value(f, True)}
    for name, f in _ARITHMETIC.items():
        setattr(_SymNode, name, lambda a, b, f=f: a._new(f(a.value, b.value)))
        compute = partial(lambda f, _, a, b: f(a, b), f)
        methods |= {name: _symbolic(name, compute), f"r{name}": _symbolic(name, compute, True)}
    for name, test in _COMPARISONS.items():
        setattr(_SymNode, name, lambda a, b, t=test: a._new(lambda: t(a.guards, a.value, b.value)))
        methods[name] = _symbolic(name, test)
    for name, method in methods.items():
        setattr(_Proxy, f"__{name}__", method)
    _SymNode.int_floordiv = _SymNode.floordiv  # type: ignore[attr-defined]


_define_operators()


class TensorProxy(Tensor):
    """Its sizes are symbolic for torch's C++ code too, such as that for indexing."""

    __slots__ = ("real_tensor", "traced_value", "tracer")
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    real_tensor: Tensor
    traced_value: Value
    tracer: Any

    def __new__(cls, tracer: Any, value: Value, real: Tensor) -> "TensorProxy":
        sizes = [proxy_for(tracer.graph.guards, size) for size in value.sizes]
        self: TensorProxy = Tensor._make_wrapper_subclass(
            cls,
            sizes,
            [0] * len(sizes),
            dtype=real.dtype,
            device=real.device,
            requires_grad=real.requires_grad,
            storage_size=0,
        )
        self.tracer, self.traced_value, self.real_tensor = tracer, value, real
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def real(proxy: TensorProxy) -> Tensor:
            proxy.tracer.refuse("it uses a tensor where the trace cannot follow")
            return proxy.real_tensor

        if len(types) > 1:
            return NotImplemented  # the other subclass turns this into plain operators
        args, kwargs = tree_map_only(cls, real, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def shape(self) -> Any:  # type: ignore[override]
        guards = self.tracer.graph.guards
        return torch.Size([proxy_for(guards, size) for size in self.traced_value.sizes])

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> Any:
        return proxy_for(self.tracer.graph.guards, math.prod(self.traced_value.sizes))

    def stride(self, dim: Any = None) -> Any:
        value, guards = self.traced_value, self.tracer.graph.guards
        strides = tuple(proxy_for(guards, value.stride(axis)) for axis in range(self.dim()))
        return strides if dim is None else strides[dim]

    def is_contiguous(self, memory_format: Any = torch.contiguous_format) -> bool:
        return torch.ops.aten.is_contiguous.memory_format(self, memory_format)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> Tensor:
        """torch's method would look at the strides first, which other sizes may change."""
        return torch.ops.aten.contiguous.default(self, memory_format=memory_format)

    def storage_offset(self) -> Any:
        self.tracer.refuse("it uses a tensor's storage_offset")
        return self.real_tensor.storage_offset()

    def item(self) -> Any:
        return torch.ops.aten.item.default(self)

    def tolist(self) -> Any:
        return self.item() if self.dim() == 0 else [part.tolist() for part in self.unbind()]

    def __repr__(self) -> str:  # type: ignore[override]
        self.tracer.refuse("it turns a tensor into text")
        with torch._C._DisableTorchDispatch():
            return repr(self.real_tensor)

    def __setattr__(self, name: str, value: Any) -> None:
        # transformers marks some caches for torch.compile, which changes no result.
        if name not in TensorProxy.__slots__ and not name.startswith("_dynamo_"):
            raise Untraceable(f"it sets a tensor's {name}")
        super().__setattr__(name, value)
