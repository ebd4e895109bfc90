"""What a saved file says about its model, beside the tensors."""

from dataclasses import dataclass
from typing import Any

import torch

from ..layers.epilogue import Epilogue
from ..layers.packed import PackedModule
from ..schemes import Config, config_from_dict

VERSION = 1


@dataclass(frozen=True)
class LayerEntry:
    """What it takes to rebuild one converted layer from its float form."""

    config: Config
    epilogue: Epilogue
    dtype: torch.dtype
    in_features: int
    out_features: int

    @classmethod
    def of(cls, layer: PackedModule) -> "LayerEntry":
        return cls(
            layer.config, layer.epilogue, layer.weight.dtype, layer.in_features, layer.out_features
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "config": self.config.to_dict(),
            **self.epilogue.to_dict(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "in_features": self.in_features,
            "out_features": self.out_features,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "LayerEntry":
        rest = dict(stored)
        config, dtype = config_from_dict(rest.pop("config")), getattr(torch, rest.pop("dtype"))
        entry = cls(
            config,
            Epilogue.take_from(rest),
            dtype,
            rest.pop("in_features"),
            rest.pop("out_features"),
        )
        if rest:
            raise ValueError(f"{min(rest)!r} is unknown; it may be from a newer torch_fakelowp")
        return entry


@dataclass(frozen=True)
class Manifest:
    # For each converted layer: a `LayerEntry`, as a dict.
    layers: dict[str, dict[str, Any]]
    # Why each other layer was left.
    reasons: dict[str, str]
    # A shared tensor is stored once; its other names point to the stored one.
    aliases: dict[str, str]
    # The modules that were in training mode.
    training: list[str]
    version: int = VERSION
