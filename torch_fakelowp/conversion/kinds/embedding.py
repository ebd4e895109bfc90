"""``nn.Embedding``, ``nn.EmbeddingBag``, their subclasses, and torch's quantized forms of them."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized

from ...layers.embedding import PackedEmbedding, PackedEmbeddingBag
from ...layers.packed import LayerParts, PackedModule
from ...layers.subclasses import packed_subclass
from ...schemes import Config, PlainWeight
from ..references import plain_attributes
from .base import LayerKind
from .customized import (
    added_members,
    added_state,
    changed_behaviour,
    clashing_members,
    copy_constants,
)

_SIZES = ("num_embeddings", "embedding_dim")
_STOCK = (nn.Embedding, nn.EmbeddingBag, quantized.Embedding, quantized.EmbeddingBag)
_CLASHING = clashing_members(nn.Embedding, [PackedEmbedding]) - set(_SIZES)
# The settings that a quantized table lacks.
_DEFAULTS = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}


def members_beyond_embedding(layer: nn.Module) -> list[str]:
    return added_members(layer, lambda cls: cls in _STOCK)


def is_quantized_table(layer: nn.Module) -> bool:
    return isinstance(layer, quantized.Embedding)


def _dequantized(table: Any) -> Tensor:
    """``dequantize`` does not know that two 4-bit codes share a byte, but a lookup does."""
    return quantized.Embedding.forward(table, torch.arange(table.num_embeddings, device="cpu"))


class EmbeddingKind(LayerKind):
    name = "embedding"
    float_type: ClassVar[type[nn.Module]] = nn.Embedding
    packed_type: ClassVar[type[PackedModule]] = PackedEmbedding

    def matches(self, module: nn.Module) -> bool:
        is_bag = isinstance(module, (nn.EmbeddingBag, quantized.EmbeddingBag))
        return isinstance(module, _STOCK) and is_bag == self.by_row

    def obstacle(self, layer: Any) -> str | None:
        if is_quantized_table(layer):
            return changed_behaviour(layer, members_beyond_embedding(layer))
        if layer.max_norm is not None:
            return "has a max_norm, and so rewrites its rows as it runs"
        clashes = sorted(
            _CLASHING.intersection([*members_beyond_embedding(layer), *plain_attributes(layer)])
        )
        expected = {"weight", *layer._non_persistent_buffers_set}
        return changed_behaviour(layer, clashes) or added_state(layer, expected)

    def stored_weight(self, layer: Any) -> Tensor:
        return layer.weight() if is_quantized_table(layer) else layer.weight.detach()

    def sides(self, layer: Any) -> tuple[int, int]:
        return (
            (layer.num_embeddings, layer.embedding_dim)
            if is_quantized_table(layer)
            else super().sides(layer)
        )

    def read(self, layer: Any) -> LayerParts:
        values = _dequantized(layer) if is_quantized_table(layer) else layer.weight.detach()
        return LayerParts(PlainWeight(values, by_row=self.by_row))

    def build(
        self, layer: Any, parts: LayerParts, config: Config, packed: Tensor | None, name: str
    ) -> PackedModule:
        layer_type = self.packed_type
        if members_beyond_embedding(layer):
            layer_type = packed_subclass(type(layer), layer_type)
        built = layer_type.from_parts(parts, config, packed, _name=name)
        if is_quantized_table(layer):
            vars(built).update(_DEFAULTS)
            if getattr(layer, "mode", "sum") != "sum":
                warnings.warn(
                    f"a quantized EmbeddingBag sums its bags, though its mode is {layer.mode!r}. "
                    "The converted one follows its mode, as the float one did",
                    stacklevel=2,
                )
            return built
        built._was_frozen = not layer.weight.requires_grad
        built._float_type = None if type(layer) is self.float_type else type(layer)
        copy_constants(layer, built)
        return built

    def restore(self, layer: PackedModule, weight: nn.Parameter) -> nn.Module:
        float_type = layer._float_type or self.float_type
        restored = float_type.__new__(float_type)
        nn.Module.__init__(restored)
        vars(restored).update(zip(_SIZES, weight.shape, strict=True))
        restored.weight = weight
        copy_constants(layer, restored)
        return restored

    def input_rows(self, layer: nn.Module, x: Tensor) -> None:
        return None


class BagKind(EmbeddingKind):
    by_row = True
    float_type = nn.EmbeddingBag
    packed_type = PackedEmbeddingBag
