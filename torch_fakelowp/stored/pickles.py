"""The module paths and the states that stored pickles have."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .. import schemes
from ..analysis import report
from ..conversion import summary
from ..layers import attention, linear
from ..layers.exact_attention import ExactAttention
from ..layers.packed import NOTES, PackedModule
from ..native import description
from . import blocks, torch_stand_ins, transformers_stand_ins

State = dict[str, Any]
Migration = Callable[[Any, State], State]


def opaque_weight(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Version 1's ``.weight``. A layer that is unpickled takes its dtype, and drops it."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def _migrates(cls: Any) -> Callable[[Migration], None]:
    """The function gets each object of this class of ours, and its state, as it is unpickled."""

    def install(migrate: Migration) -> None:
        set_state = cls.__setstate__
        cls.__setstate__ = lambda self, state: set_state(self, migrate(self, state))

    return install


@_migrates(PackedModule)
def _layer(layer: PackedModule, state: State) -> State:
    """Up to release 0.2, ``weight`` was no parameter, and a ``Conv1D`` became an ``nn.Linear``."""
    if "weight" in state["_parameters"]:
        return state
    state["_parameters"] = {"weight": None, **state["_parameters"]}
    if "weight" in state:
        state["_weight_dtype"] = state.pop("weight").dtype
    if state.pop("_loads_transposed", False):
        from ..layers.conv1d import PackedConv1D

        layer.__class__ = PackedConv1D
    for name in ("_tie", "_warned", "_is_rotated", "activations", "accumulate", "spill"):
        state.pop(name, None)
    return NOTES | state


@_migrates(schemes.Int8Config)
def _config(_: object, state: State) -> State:
    """Version 1 had no rotation."""
    return {"rotate": False} | state


@_migrates(attention.MultiheadAttention)
def _attention(_: object, state: State) -> State:
    """Version 1 kept stand-ins for the two fused parameters."""
    return {name: value for name, value in state.items() if not name.startswith("in_proj_")}


@_migrates(ExactAttention)
def _emulated_attention(module: ExactAttention, state: State) -> State:
    """In release 0.2, emulated attention had no class of its own."""
    if "products" in state["_modules"]:
        module._become_emulated()
    return state


_EARLIER_PATHS: dict[str, ModuleType] = {
    "attention": attention,
    "configs": schemes,
    "description": description,
    "model_summary": summary,
    "modules": linear,
    "opaque_weight": sys.modules[__name__],
    "report": report,
    **dict.fromkeys(
        (
            f"fusion.{name}"
            for name in ("encoder_layer", "image_block", "operands", "transformers_block")
        ),
        blocks,
    ),
    "fusion.exact": torch_stand_ins,
    "fusion.exact_transformers": transformers_stand_ins,
}

sys.modules.update({f"torch_fakelowp.{name}": module for name, module in _EARLIER_PATHS.items()})
