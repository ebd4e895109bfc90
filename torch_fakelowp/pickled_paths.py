"""Keeps the names that stored pickles use importable."""

import sys
from types import ModuleType
from typing import Any

import torch

from . import schemes
from .analysis import report
from .conversion import summary
from .layers import attention, linear
from .native import description


def opaque_weight(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The first release's ``.weight``. A layer that is unpickled takes its dtype, and drops it."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


_MOVED: dict[str, ModuleType] = {
    "attention": attention,
    "configs": schemes,
    "description": description,
    "model_summary": summary,
    "modules": linear,
    "opaque_weight": sys.modules[__name__],
    "report": report,
}

for _name, _module in _MOVED.items():
    sys.modules[f"{__package__}.{_name}"] = _module
    setattr(sys.modules[__package__], _name, _module)
