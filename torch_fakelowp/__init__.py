"""Exact, fast low-precision linear layers for PyTorch on the CPU."""

from .attention import MultiheadAttention
from .configs import FloatConfig, Fp16Config, Int8Config, SparseConfig
from .conversion import convert
from .description import describe
from .library import available_isas, isa, library_path
from .model_summary import summary
from .modules import FloatLinear, Fp16Linear, Int8Linear, SparseLinear
from .pruning import prune
from .saving import load, save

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
    "available_isas",
    "convert",
    "describe",
    "isa",
    "library_path",
    "load",
    "prune",
    "save",
    "summary",
]
