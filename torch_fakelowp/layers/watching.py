"""Whether a module's call may be skipped, in favour of an operator that does the same."""

from typing import Any

from torch.nn.modules import module as torch_module

from ..program.runner import own_forward

GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)


def runs_only_its_forward(module: Any) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, *GLOBAL_HOOKS)
    return not any(hooks) and own_forward(module) is None
