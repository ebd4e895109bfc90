"""The kinds of arithmetic that a layer can use: one file for each, with its config and packing."""

from .base import Config, config_from_dict
from .floats import FloatConfig
from .fp16 import Fp16Config
from .int4 import Int4Config
from .int8 import Int8Config
from .plain_weight import PlainWeight
from .sparse import SparseConfig
from .tensor_core import TensorCoreConfig

__all__ = [
    "Config",
    "FloatConfig",
    "Fp16Config",
    "Int4Config",
    "Int8Config",
    "PlainWeight",
    "SparseConfig",
    "TensorCoreConfig",
    "config_from_dict",
]
