"""Importing this lets transformers save and load models with packed layers.

A folder stores each packed weight under the float weight's name, as bytes of another shape, and
lists the layers in its config. So transformers finds, shards and ties them as it would any weight,
and without this plug-in it raises for the shape instead of drawing random weights.
"""

from . import parameterless, quantizer, resizing, saving  # noqa: F401  (they register themselves)
from .config import QuantizationConfig

__all__ = ["QuantizationConfig"]
