"""Has a whole model enter the exact mode, and says which of a model's parts do."""

from collections.abc import Iterator

from torch import nn
from torch.jit import ScriptModule

from ..layers.product import PackedProduct
from ..program.runner import enter_mode_in, is_fused
from .buffers import recompute_buffers
from .finding import Survey

# The role of a module that enters the mode, as all those inside it do.
MODE = "mode"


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
