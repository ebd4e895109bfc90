"""What the version in a state dict's metadata says of a packed layer."""

from typing import Any

from torch import nn

from ..conversion.finding import Survey
from ..conversion.fusing import set_attention
from ..conversion.roles import choose_roles, give_roles
from ..conversion.states import AFTER_LOADING
from ..layers.packed import PackedModule
from ..program.runner import is_fused
from .torch_stand_ins import EXACT

_UP_TO_RELEASE_0_2 = 1
# That release's ``to_float`` gave a ``Conv1D`` a row for each output.
_ROW_FOR_EACH_OUTPUT = 1001
_load = PackedModule._load_from_state_dict


def _load_any_version(
    self: PackedModule, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    if self._layout == "transposed" and metadata.get("version") == _ROW_FOR_EACH_OUTPUT:
        state = state | {prefix + "weight": state[prefix + "weight"].t()}
    _load(self, state, prefix, metadata, *rest)
    if prefix + "packed" in state and "version" in metadata:
        self._version = metadata["version"]  # which its own state will then have too


def _keep_earlier_arithmetic(model: nn.Module) -> None:
    """An optimized model then had float32 attention, and stand-ins with last bits of their own."""
    layers = (module for module in model.modules() if isinstance(module, PackedModule))
    if is_fused(model) and any(layer._version == _UP_TO_RELEASE_0_2 for layer in layers):
        give_roles(model, choose_roles(Survey(model), [EXACT], lambda *_: None))
        set_attention(model, in_integers=False)


PackedModule._load_from_state_dict = _load_any_version  # type: ignore[method-assign, assignment]
AFTER_LOADING.append(_keep_earlier_arithmetic)
