"""Finds what a model holds outside its registries: in lists, closures and plain objects."""

import dis
import gc
import weakref
from collections import deque
from collections.abc import Collection, Container, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from ..program.runner import attributes_without_mode

# A module's own bookkeeping: its parameters, buffers, children and hooks.
BOOKKEEPING = frozenset(vars(nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OPAQUE = (str, bytes, int, float, type, ModuleType, Tensor, type(None))


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Those that a copy would get, which leaves out what the module's class says not to keep."""
    is_own = type(module).__getstate__ is not nn.Module.__getstate__
    state = attributes_without_mode(module)
    if is_own and not isinstance(module, ScriptModule):
        with suppress(RuntimeError):  # a parametrized module refuses
            kept = module.__getstate__()
            state = {
                name: state[name] for name in state if not isinstance(kept, dict) or name in kept
            }
    return {name: value for name, value in state.items() if name not in BOOKKEEPING}


def members_of(value: Any) -> Iterator[tuple[str, Any]]:
    """What a container or plain object holds, each with the text that would reach it."""
    if isinstance(value, (*_OPAQUE, FunctionType, MethodType)):
        return
    if isinstance(value, dict):
        for index, (key, member) in enumerate(value.items()):
            yield f"[{key!r}]" if isinstance(key, (str, int, tuple)) else f"[#{index}]", member
    elif isinstance(value, (list, tuple, deque)):
        yield from ((f"[{index}]", member) for index, member in enumerate(value))
    elif isinstance(value, partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    else:
        state = dict(getattr(value, "__dict__", {}))
        for cls in type(value).__mro__:
            slots = (slot for slot in vars(cls).values() if isinstance(slot, MemberDescriptorType))
            for slot in slots if "__slots__" in vars(cls) else ():
                with suppress(AttributeError):  # not set
                    state[slot.__name__] = slot.__get__(value)
        yield from ((f".{name}", member) for name, member in state.items())


def cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _targets_of(value: Any) -> Iterator[Any]:
    """Everything that using ``value`` can reach in one step."""
    if isinstance(value, (MethodType, BuiltinMethodType)):
        yield value.__self__
    elif isinstance(value, FunctionType):
        yield from map(cell_contents, value.__closure__ or ())
        yield from (value.__defaults__, value.__kwdefaults__)
        loads = (i.argval for i in dis.get_instructions(value) if i.opname == "LOAD_GLOBAL")
        # Other globals would lead into all of Python.
        yield from (
            found for name in loads if isinstance(found := value.__globals__.get(name), nn.Module)
        )
    elif isinstance(value, weakref.ref):
        yield value()
    elif type(value).__module__ == "itertools":
        yield from gc.get_referents(value)
    else:
        yield from value if isinstance(value, (set, frozenset, dict)) else ()
        yield from (member for _, member in members_of(value))


def reachable(start: Any, stop_at: Container[nn.Module], seen: set[int]) -> Iterator[Any]:
    """``start`` and all that it leads to, short of entering a module of ``stop_at``."""
    pending = [start]
    while pending:
        value = pending.pop()
        if id(value) in seen or (isinstance(value, _OPAQUE) and not isinstance(value, Tensor)):
            continue
        seen.add(id(value))
        yield value
        if not (isinstance(value, nn.Module) and value in stop_at):
            pending += _targets_of(value)


def is_own_forward(module: nn.Module, value: Any) -> bool:
    """Removing accelerate's hooks leaves the class's ``forward`` behind as an attribute."""
    return (
        isinstance(value, MethodType)
        and value.__self__ is module
        and value.__func__ is type(module).forward
    )


def held_objects(modules: dict[nn.Module, list[str]]) -> list[tuple[str, Any]]:
    """The modules, tensors, functions and optimizers in plain attributes, after their names."""
    seen: set[int] = set()
    held = []
    for module, names in modules.items():
        for attribute, value in plain_attributes(module).items():
            if attribute.endswith("forward") and is_own_forward(module, value):
                continue
            name = f"{names[0]}.{attribute}" if names[0] else attribute
            held += [(name, found) for found in reachable(value, modules, seen)]
    return [
        (name, found)
        for name, found in held
        if isinstance(found, (nn.Module, Tensor, MethodType, FunctionType, Optimizer))
    ]


def hooks_of(modules: Collection[nn.Module]) -> list[Any]:
    return [
        hook for module in modules for name in _HOOKS for hook in getattr(module, name).values()
    ]


def held_by_hooks(modules: Collection[nn.Module]) -> list[nn.Module]:
    found = reachable(hooks_of(modules), modules, set())
    return [module for module in found if isinstance(module, nn.Module)]
