"""The families of modules that conversion knows: one file for each, listed here."""

from .adapters import AdapterKind
from .attention import AttentionKind, EncoderKind
from .base import HostKind, LayerKind
from .linear import LinearKind

LAYER_KINDS: list[LayerKind] = [LinearKind()]
HOST_KINDS: list[HostKind] = [AttentionKind(), EncoderKind(), AdapterKind()]

__all__ = ["HOST_KINDS", "LAYER_KINDS", "HostKind", "LayerKind"]
