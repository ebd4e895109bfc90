"""Has a whole model enter the exact mode, and says which of a model's parts do."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ..exactness.graphs import INTEGER_MARK
from ..layers.emulated_attention import caps_its_scores, implementation_of
from ..layers.product import PackedProduct
from ..program.runner import enter_mode_in, has_integer_attention, is_fused
from .buffers import recompute_buffers
from .finding import Survey
from .planning import Roles

# The role of a module that enters the mode, as all those inside it do.
MODE = "mode"
# The role of a module whose attention is in integers, as is that of all those inside it. One of
# those that has float32 again is listed with a reason.
INTEGERS = "integer_attention"
# Each gets a module whose attention has been set. hf/soft_caps.py adds one.
ON_SETTING_ATTENTION: list[Callable[[nn.Module], None]] = []


def _needs_mode(module: nn.Module) -> bool:
    """A packed layer is exact already."""
    has_no_code = type(module).forward in (nn.Module.forward, PackedProduct.forward)
    return not has_no_code or "forward" in vars(module)


def enter_mode(model: nn.Module) -> None:
    recompute_buffers(model)
    for module in model.modules():
        # A script has to rely on its caller's mode.
        if not isinstance(module, ScriptModule) and (module is model or _needs_mode(module)):
            enter_mode_in(module)


def outermost_in_mode(survey: Survey) -> Iterator[str]:
    covered: set[nn.Module] = set()
    for module, names in survey.modules.items():
        if is_fused(module) and module not in covered:
            covered.update(module.modules())
            yield names[0]


def set_attention(model: nn.Module, in_integers: bool) -> None:
    for module in model.modules():
        if in_integers and is_fused(module):
            vars(module)[INTEGER_MARK] = True
        else:
            vars(module).pop(INTEGER_MARK, None)
        for follow in ON_SETTING_ATTENTION:
            follow(module)


def changes_of_attention(survey: Survey) -> dict[str, Any]:
    """The entries of the role, with each module before those inside it."""
    changes: dict[str, str | None] = {}
    in_integers: set[nn.Module] = set()
    for module, names in survey.modules.items():
        # Loading would otherwise take such a module off "eager" again.
        is_opted_out = caps_its_scores(module) and implementation_of(module) == "eager"
        has_it = has_integer_attention(module) and not is_opted_out
        if has_it and module not in in_integers:
            in_integers.update(module.modules())
            changes[names[0]] = None
        elif is_fused(module) and not has_it and module in in_integers:
            in_integers.difference_update(module.modules())
            changes[names[0]] = "float32"
    return changes


def roles_for_fusing(attention: str) -> Roles:
    return {role: {"": None} for role in ([MODE, INTEGERS] if attention == "int" else [MODE])}
