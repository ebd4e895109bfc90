"""``nn.Embedding`` and its subclasses."""

from typing import Any

from torch import Tensor, nn

from ...layers.embedding import PackedEmbedding
from ...layers.packed import LayerParts, PackedModule
from ...layers.subclasses import packed_subclass
from ...schemes import Config, PlainWeight
from .base import LayerKind
from .customized import added_members, added_state, changed_behaviour, clashing_members

_SIZES = ("num_embeddings", "embedding_dim")
_CLASHING = clashing_members(nn.Embedding, [PackedEmbedding]) - set(_SIZES)


def members_beyond_embedding(layer: nn.Module) -> list[str]:
    return added_members(layer, lambda cls: cls is nn.Embedding)


def _copy_constants(source: nn.Module, target: nn.Module) -> None:
    """Buffers that no checkpoint holds, such as the scale of Gemma's embeddings."""
    for name in sorted(source._non_persistent_buffers_set):
        target.register_buffer(name, source._buffers[name], persistent=False)


class EmbeddingKind(LayerKind):
    name = "embedding"

    def matches(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Embedding)

    def obstacle(self, layer: Any) -> str | None:
        if layer.max_norm is not None:
            return "has a max_norm, and so rewrites its rows as it runs"
        clashes = sorted(_CLASHING.intersection([*members_beyond_embedding(layer), *vars(layer)]))
        expected = {"weight", *layer._non_persistent_buffers_set}
        return changed_behaviour(layer, clashes) or added_state(layer, expected)

    def read(self, layer: Any) -> LayerParts:
        return LayerParts(PlainWeight(layer.weight.detach()))

    def build(
        self, layer: Any, parts: LayerParts, config: Config, packed: Tensor | None
    ) -> PackedModule:
        layer_type: type[PackedModule] = PackedEmbedding
        if members_beyond_embedding(layer):
            layer_type = packed_subclass(type(layer), layer_type)
        built = layer_type.from_parts(parts, config, packed)
        built._was_frozen = not layer.weight.requires_grad
        built._float_type = None if type(layer) is nn.Embedding else type(layer)
        _copy_constants(layer, built)
        return built

    def restore(self, layer: PackedModule, weight: nn.Parameter) -> nn.Module:
        float_type = layer._float_type or nn.Embedding
        restored = float_type.__new__(float_type)
        nn.Module.__init__(restored)
        vars(restored).update(zip(_SIZES, weight.shape, strict=True))
        restored.weight = weight
        _copy_constants(layer, restored)
        return restored

    def input_rows(self, layer: nn.Module, x: Tensor) -> None:
        return None
