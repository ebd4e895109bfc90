"""A drop-in ``nn.Embedding`` whose table is packed as a linear layer's weight would be."""

import torch
from torch import Tensor, nn

from .packed import PackedModule


class PackedEmbedding(PackedModule, nn.Embedding):  # type: ignore[override]  # `weight` is a property
    """Unpacks only the rows that it is asked for. A tied head shares the table."""

    __jit_unused_properties__ = ["epilogue", "num_embeddings", "embedding_dim"]  # noqa: RUF012

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.fakelowp.embedding(
            input, self.packed, self.in_features, self._weight_dtype
        )

    @property
    def num_embeddings(self) -> int:
        return self.out_features

    @num_embeddings.setter
    def num_embeddings(self, count: int) -> None:
        if count != self.out_features:
            raise ValueError(f"the table has {self.out_features} rows; assign its weight first")

    @property
    def embedding_dim(self) -> int:  # type: ignore[override]
        return self.in_features

    def reset_parameters(self) -> None:
        """Initializes the table as a new ``nn.Embedding``'s would be."""
        if not self.packed.is_meta:
            fresh = nn.Embedding(
                self.out_features, self.in_features, self.padding_idx, device="cpu"
            )
            self.write_weight(fresh.weight)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.out_features}, {self.in_features}{padding}, config={self.config}"
