"""Exact, fast low-precision linear layers for PyTorch on the CPU."""

from .attention import MultiheadAttention
from .budget import choose_overrides
from .comparison import compare
from .configs import FloatConfig, Fp16Config, Int8Config, SparseConfig, TensorCoreConfig
from .conversion import convert
from .description import describe
from .library import available_isas, isa, library_path
from .model_summary import summary
from .modules import FloatLinear, Fp16Linear, Int8Linear, SparseLinear, TensorCoreLinear
from .pruning import apply_masks, prune
from .saving import load, save
from .version import __version__

__all__ = [
    "FloatConfig",
    "FloatLinear",
    "Fp16Config",
    "Fp16Linear",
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
    "isa",
    "library_path",
    "load",
    "prune",
    "save",
    "summary",
]
