"""Importing this lets transformers save and load models with packed layers.

A folder stores each packed weight under the float weight's name, as bytes of another shape, and
lists the layers in its config. So transformers finds, shards and ties them as it would any weight.
Without this plug-in, transformers refuses the folder with a message that says what to import.
"""

import transformers

from ..version import OLDEST_TRANSFORMERS_TO_SHARE, check_transformers

check_transformers(transformers.__version__, OLDEST_TRANSFORMERS_TO_SHARE)

from . import cache, generation, quantizer, resizing, saving, soft_caps  # noqa: E402, F401  (they register)
from .config import QuantizationConfig  # noqa: E402

__all__ = ["QuantizationConfig"]
