"""Keeps the module paths that stored pickles name importable."""

import sys
from types import ModuleType

from . import schemes
from .analysis import report
from .conversion import summary
from .layers import attention, linear, opaque_weight
from .native import description

_MOVED: dict[str, ModuleType] = {
    "attention": attention,
    "configs": schemes,
    "description": description,
    "model_summary": summary,
    "modules": linear,
    "opaque_weight": opaque_weight,
    "report": report,
}

for _name, _module in _MOVED.items():
    sys.modules[f"{__package__}.{_name}"] = _module
    setattr(sys.modules[__package__], _name, _module)
