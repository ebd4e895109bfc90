"""Notices what a user has added to a stock module, and a replacement would lose."""

from collections.abc import Callable, Iterable, Set
from itertools import takewhile

from torch import nn
from torch.nn.utils import parametrize

from ...program.runner import own_forward
from ..references import is_own_forward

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


def clashing_members(stock: type, ours: Iterable[type]) -> frozenset[str]:
    """A subclass that defines one of these manages its state itself, or would hide one of ours."""
    managing = """
        weight bias state_dict load_state_dict _save_to_state_dict _load_from_state_dict _apply
        get_extra_state set_extra_state __getattr__ __getattribute__ __setattr__ __getstate__
        __setstate__ __reduce__ __reduce_ex__ __deepcopy__ __slots__ config packed options relu
        _operator _scheme_options
        """.split()
    return frozenset(managing) | {n for cls in ours for n in dir(cls) if not hasattr(stock, n)}


def added_members(module: nn.Module, is_stock: Callable[[type], bool]) -> list[str]:
    """What the module's classes define beyond the stock one's, with ``forward`` first."""
    classes = takewhile(lambda cls: not is_stock(cls), type(module).__mro__)
    names = {name for cls in classes for name in vars(cls)} - _HARMLESS
    return sorted(names, key=lambda name: (name != "forward", name))


def changed_behaviour(module: nn.Module, own_members: list[str]) -> str | None:
    """``own_members`` are those of its class that a replacement could not keep."""
    if parametrize.is_parametrized(module):
        return "is parametrized; remove_parametrizations() bakes the weight in"
    if own_members:
        return f"is a {type(module).__name__}, a subclass with its own {own_members[0]}"
    if "_hf_hook" in vars(module):
        return (
            "has accelerate's hooks; first call "
            "accelerate.hooks.remove_hook_from_module(model, recurse=True)"
        )
    if (forward := own_forward(module)) is not None and not is_own_forward(module, forward):
        return "has a forward of its own"
    return None


def added_state(module: nn.Module, expected: Set[str]) -> str | None:
    if extra := sorted({*module._parameters, *module._buffers, *module._modules} - expected):
        return f"holds {', '.join(extra)}, which a packed layer would lose"
    if any(getattr(module, hooks) for hooks in _STATE_HOOKS):
        return "has state-dict hooks, which expect a float weight"
    return None


def copy_constants(source: nn.Module, target: nn.Module) -> None:
    """Buffers that no checkpoint holds, such as the scale of Gemma's embeddings."""
    for name in sorted(source._non_persistent_buffers_set):
        target.register_buffer(name, source._buffers[name], persistent=False)
