"""Exact, fast low-precision layers and transformers for PyTorch on the CPU."""

from . import command_start, integrations, stored  # noqa: F401  (they register themselves)
from .analysis.comparison import compare
from .analysis.overrides import choose_overrides
from .conversion.convert import convert
from .conversion.restoring import to_float
from .conversion.summary import summary
from .exactness.mode import exact
from .fusion.optimize import fuse, optimize
from .layers.attention import MultiheadAttention
from .layers.linear import (
    FloatLinear,
    Fp16Linear,
    Int4Linear,
    Int8Linear,
    SparseLinear,
    TensorCoreLinear,
)
from .native.description import describe
from .native.library import available_isas, isa, library_path
from .schemes import FloatConfig, Fp16Config, Int4Config, Int8Config, SparseConfig, TensorCoreConfig
from .storage.loading import load
from .storage.saving import save
from .training.pruning import apply_masks, prune
from .version import __version__

integrations.meet_libraries()

__all__ = [
    "FloatConfig",
    "FloatLinear",
    "Fp16Config",
    "Fp16Linear",
    "Int4Config",
    "Int4Linear",
    "Int8Config",
    "Int8Linear",
    "MultiheadAttention",
    "SparseConfig",
    "SparseLinear",
    "TensorCoreConfig",
    "TensorCoreLinear",
    "__version__",
    "apply_masks",
    "available_isas",
    "choose_overrides",
    "compare",
    "convert",
    "describe",
    "exact",
    "fuse",
    "isa",
    "library_path",
    "load",
    "optimize",
    "prune",
    "save",
    "summary",
    "to_float",
]
