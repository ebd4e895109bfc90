"""Gives peft a float copy of each module that it trains whole, such as a classifier."""

from functools import wraps
from typing import Any

from peft.utils.other import ModulesToSaveWrapper

from ..conversion.restoring import to_float
from ..layers.packed import PackedModule

_update = ModulesToSaveWrapper.update


@wraps(_update)
def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    _update(self, adapter_name, *args, **kwargs)
    trained = self.modules_to_save[adapter_name]
    if any(isinstance(module, PackedModule) for module in trained.modules()):
        is_active = adapter_name == self.active_adapter
        self.modules_to_save[adapter_name] = to_float(trained).requires_grad_(is_active)


ModulesToSaveWrapper.update = update  # type: ignore[method-assign]
