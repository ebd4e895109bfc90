"""Says which function of our epilogue has the bits of an activation module."""

from typing import Any

from torch import nn

from ..program.runner import is_fused
from .stand_ins import qualified_name

# In the exact mode.
_FUNCTIONS = {
    qualified_name(nn.SiLU): "silu",
    qualified_name(nn.Tanh): "tanh",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_new",
    "transformers.activations.SiLUActivation": "silu",
}


def function_of(module: Any) -> str | None:
    """Its name for ``apply_function``."""
    if type(module) is nn.ReLU:
        return "relu"
    if hasattr(module, "_function"):  # a stand-in in a stored model
        return module._function()
    # transformers' two kinds of GELU can also be told to run a formula that is written out.
    is_written_out = hasattr(getattr(module, "act", None), "__func__")
    if not isinstance(module, nn.Module) or not is_fused(module) or is_written_out:
        return None
    if type(module) is nn.GELU:
        return "gelu_tanh" if module.approximate == "tanh" else "gelu"
    return _FUNCTIONS.get(qualified_name(type(module)))
