"""The families of modules that conversion knows: one file for each, listed here."""

from ...layers.emulated_attention import ATTENTION
from .adapters import AdapterKind
from .attention import AttentionKind, EncoderKind
from .base import HostKind, LayerKind
from .conv import ConvKind
from .embedding import BagKind, EmbeddingKind
from .experts import ExpertsHostKind, ExpertsKind
from .linear import LinearKind
from .recurrent import RECURRENT, RecurrentKind

LAYER_KINDS: list[LayerKind] = [LinearKind(), EmbeddingKind(), BagKind(), ConvKind(), ExpertsKind()]
HOST_KINDS: list[HostKind] = [
    AttentionKind(),
    EncoderKind(),
    AdapterKind(),
    ExpertsHostKind(),
    RecurrentKind(),
]
# What ``kinds`` can name. Attention is a role, since it has no weight of its own.
EVERY_KIND = (*dict.fromkeys(kind.name for kind in LAYER_KINDS), RECURRENT, ATTENTION)

__all__ = ["EVERY_KIND", "HOST_KINDS", "LAYER_KINDS", "RECURRENT", "HostKind", "LayerKind"]
