"""Decides which objects that are written in C a traced call may use.

Python code shows what it reads and writes. C code does not, so it has to be known to be harmless.
"""

import re
import struct
from functools import lru_cache
from types import BuiltinFunctionType, ModuleType
from typing import Any

_PURE_PACKAGES = frozenset(
    """
    builtins math cmath operator _operator itertools functools _functools collections _collections
    abc _abc types typing weakref _weakref contextvars _contextvars re _sre _bisect _heapq torch
    """.split()
)
_IMPURE_BUILTINS = frozenset("print open input eval exec globals breakpoint".split())
_PURE_IN_SYS = frozenset("getrecursionlimit intern exc_info".split())  # `inspect` calls these
# torch's setters, but for those with which a `with` statement turns gradients or autocast off.
_TORCH_SETTER = re.compile(
    r"_?(set_(?!grad_enabled|autocast)|manual_seed|push_|from_?(numpy|buffer|file|dlpack))"
)
_TORCH_GETTER = re.compile(r"_?(is|get|are|len)_")
# Each gives away a tensor's values or its address without calling an operator, or needs autograd.
BEHIND_THE_TRACER = frozenset(
    "numpy data_ptr untyped_storage _version _base backward register_hook grad".split()
)
# Their objects have state in C, which either never changes or changes no result.
_HARMLESS_TYPES = re.compile(
    r"builtins\.(\w*descriptor|method-wrapper|instancemethod|code|range|slice|ellipsis)"
    r"|torch\.(dtype|device|layout|memory_format|[fi]info|qscheme|(_C|jit)\.ScriptFunction)"
    r"|re\.Pattern|[\w.]+(GenericAlias|UnionType)|_abc\._abc_data|_thread\.(lock|RLock)"
    r"|operator\.\w+|functools\._lru_cache_wrapper|_?collections\._tuplegetter"
    r"|numpy\.(ufunc|dtypes\.\w+)"
)
_IS_IMMUTABLE_TYPE, _IS_HEAP_TYPE = 1 << 8, 1 << 9


def _package_of(x: Any) -> str:
    return (getattr(x, "__module__", None) or "").partition(".")[0]


def is_method_of_an_object(builtin: Any) -> bool:
    """Such as ``[].append``, which is then as harmless as its object."""
    owner = builtin.__self__
    is_pybind = type(owner).__name__.startswith(("PyCapsule", "pybind11"))
    return owner is not None and not isinstance(owner, (ModuleType, type)) and not is_pybind


def _is_pure_builtin(function: Any) -> bool:
    # torch's functions, such as torch.cat, are static methods of a class in torch._C.
    package, name = (
        _package_of(function) or _package_of(function.__self__) or "torch",
        function.__name__,
    )
    if package == "torch":
        return not _TORCH_SETTER.match(name)
    if package == "sys":
        return name in _PURE_IN_SYS
    return name == "__new__" or (package in _PURE_PACKAGES and name not in _IMPURE_BUILTINS)


def objection_to(x: Any) -> str | None:
    cls = type(x)
    if cls is BuiltinFunctionType:
        return None if _is_pure_builtin(x) else f"it calls {x.__name__}, which a program would not"
    is_enum = hasattr(cls, "__members__")  # of pybind11
    is_harmless = is_enum or _HARMLESS_TYPES.fullmatch(f"{cls.__module__}.{cls.__name__}")
    return None if is_harmless else f"it uses a {cls.__name__}, whose state a trace cannot see"


def is_torch_setting(x: Any) -> bool:
    """Whether it reads one, as ``torch.get_num_threads`` does."""
    is_torchs = type(x) is BuiltinFunctionType and _package_of(x) == "torch"
    try:
        return bool(is_torchs and _TORCH_GETTER.match(x.__name__) and type(x()) in (bool, int, str))
    except (TypeError, RuntimeError):  # it takes arguments, or is for another device
        return False


def is_pure_class(cls: type) -> bool:
    """Whether its new objects are harmless. Those of ``datetime`` are not."""
    in_c = (base for base in cls.__mro__ if base.__base__ is object and has_state_in_c(base))
    return _package_of(cls) == "torch" or all(
        _package_of(base) in _PURE_PACKAGES or base.__module__ in ("numpy", "_thread")
        for base in in_c
    )


def is_open_to_change(cls: type) -> bool:
    is_in_python = cls.__flags__ & (_IS_HEAP_TYPE | _IS_IMMUTABLE_TYPE) == _IS_HEAP_TYPE
    return is_in_python and type(cls).__name__ != "pybind11_type"


@lru_cache(maxsize=1024)
def count_slots(cls: Any) -> int:
    declared = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    names = [name for each in declared for name in ([each] if isinstance(each, str) else each)]
    return sum(name not in ("__dict__", "__weakref__") for name in names)


def has_state_in_c(cls: type) -> bool:
    """Its objects are then larger than their slots, their dict and their weak references need."""
    pointers = count_slots(cls) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    expected = object.__basicsize__ + pointers * struct.calcsize("P")
    return cls.__itemsize__ > 0 or cls.__basicsize__ > expected
