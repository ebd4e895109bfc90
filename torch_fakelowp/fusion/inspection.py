"""Finds what a stand-in would skip: hooks, adapters, and code other than its makers'."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..conversion.kinds.adapters import adapters_in
from ..conversion.references import is_own_forward
from ..exactness.forward import attributes_without_mode
from ..layers.emulated_attention import looks_up_its_attention
from ..layers.watching import GLOBAL_HOOKS

# transformers wraps some methods with the help of `kernels`.
_MAKERS = ("torch", "transformers", "kernels", "torch_fakelowp")


def _is_the_makers(module_name: str) -> bool:
    return module_name.partition(".")[0] in _MAKERS


def _homes_of(function: Any) -> Iterator[str]:
    """The modules that define a function and all that it wraps. ``__module__`` can be copied."""
    while isinstance(function, FunctionType):
        yield function.__globals__.get("__name__", "")
        function = getattr(function, "__wrapped__", None)


def foreign_code(module: nn.Module) -> str | None:
    """As words that can follow "it"."""
    state = attributes_without_mode(module)
    for cls in type(module).__mro__[: type(module).__mro__.index(nn.Module)]:
        if not _is_the_makers(cls.__module__):
            return f"is a {cls.__name__}, whose code is unknown"
        for name, member in vars(cls).items():
            is_shadowed = name in state and not is_own_forward(module, state[name])
            if isinstance(member, FunctionType) and not name.startswith("__"):  # noqa: SIM102
                if is_shadowed or not all(map(_is_the_makers, _homes_of(member))):
                    return f"has had its {name} replaced"
    return None


def _has_hooks(module: nn.Module) -> bool:
    """transformers leaves hooks that collect attention weights, and "sdpa" gives them none."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(list(_homes_of(hook)) != ["transformers.utils.output_capturing"] for hook in hooks)


def drops_out(module: nn.Module) -> bool:
    """Whether it does so in training mode."""
    return isinstance(module, (nn.Dropout, nn.MultiheadAttention)) or looks_up_its_attention(module)


def skipped_by_fusing(block: nn.Module) -> str | None:
    if any(GLOBAL_HOOKS):
        return "a hook is registered for all modules"
    for name, module in block.named_modules():
        if adapters_in(module):
            return f"{name} has an adapter"
        if reason := foreign_code(module):
            return f"{name or 'it'} {reason}"
        if module.training and (module is block or drops_out(module)):
            return f"{name or 'it'} is in training mode; call eval()"
        if name and _has_hooks(module):
            return f"{name} has a hook"
    return None
