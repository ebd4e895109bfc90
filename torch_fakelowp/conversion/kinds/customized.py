"""Notices what a user has added to a stock module, and a replacement would lose."""

from collections.abc import Callable, Set

from torch import nn
from torch.nn.utils import parametrize

_STATE_HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
# A subclass may define these and still compute what its base does.
_HARMLESS = frozenset(
    "__module__ __doc__ __init__ __annotations__ __firstlineno__ __static_attributes__ "
    "__dict__ __weakref__ __slotnames__ __repr__ extra_repr "
    "reset_parameters _reset_parameters".split()
)


def changed_behaviour(module: nn.Module, is_stock: Callable[[type], bool]) -> str | None:
    if parametrize.is_parametrized(module):
        return "is parametrized; remove_parametrizations() bakes the weight in"
    for cls in type(module).__mro__:
        if is_stock(cls):
            break
        if defined := sorted(vars(cls).keys() - _HARMLESS):
            name = "forward" if "forward" in defined else defined[0]
            return f"is a {type(module).__name__}, a subclass with its own {name}"
    if "forward" in vars(module):
        return "has a forward of its own"
    return None


def added_state(module: nn.Module, expected: Set[str]) -> str | None:
    if extra := sorted({*module._parameters, *module._buffers, *module._modules} - expected):
        return f"holds {', '.join(extra)}, which a packed layer would lose"
    if any(getattr(module, hooks) for hooks in _STATE_HOOKS):
        return "has state-dict hooks, which expect a float weight"
    return None
