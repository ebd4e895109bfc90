"""What a saved file says about its model, beside the tensors."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from ..conversion.roles import Roles, checked_roles
from ..layers.epilogue import Epilogue
from ..layers.packed import PackedModule
from ..schemes import Config, config_from_dict

VERSION = 2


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
            layer.config, layer.epilogue, layer._weight_dtype, layer.in_features, layer.out_features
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
        options, dtype_name, *sizes = (
            rest.pop(key, None) for key in ("config", "dtype", "in_features", "out_features")
        )
        dtype = vars(torch).get(str(dtype_name))
        if not (
            isinstance(options, dict)
            and isinstance(dtype, torch.dtype)
            and all(type(size) is int for size in sizes)
        ):
            raise ValueError(f"the layer entry {stored!r} is malformed")
        entry = cls(config_from_dict(options), Epilogue.take_from(rest), dtype, *sizes)
        if rest:
            raise ValueError(f"{min(rest)!r} is unknown; it may be from a newer torch_fakelowp")
        return entry


@dataclass(frozen=True)
class Manifest:
    layers: dict[str, LayerEntry]
    # Why each other layer was left, or a layer has an unusual config.
    reasons: dict[str, str]
    # A shared tensor is stored once; its other names point to the stored one.
    aliases: dict[str, str]
    # The modules that were in training mode.
    training: list[str]
    # The names of the tensors that lie in lists, dicts and plain objects.
    held: list[str] = field(default_factory=list)
    # For each tensor that was not contiguous: its dimensions, from the largest stride to the least.
    orders: dict[str, list[int]] = field(default_factory=dict)
    roles: Roles = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    version: int = VERSION

    def to_json(self) -> str:
        stored = vars(self) | {
            "layers": {name: entry.to_dict() for name, entry in self.layers.items()}
        }
        return json.dumps(stored | {"checksum": _checksum(stored)})

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        """Raises `NewerFormat`, or ``ValueError`` if the text is damaged."""
        stored = json.loads(text)
        version = stored.get("version") if isinstance(stored, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}")
        if version > VERSION:
            raise NewerFormat(version)
        if version > 1 and stored.pop("checksum", None) != _checksum(stored):
            raise ValueError("its checksum does not match")
        for name, (container, member) in _FORMS.items():
            value = stored.get(name, container() if name in _SINCE_VERSION_2 else None)
            members = value.values() if isinstance(value, dict) else value
            if type(value) is not container or not all(type(item) is member for item in members):
                raise ValueError(f"its {name!r} is malformed")
        layers = {name: LayerEntry.from_dict(entry) for name, entry in stored["layers"].items()}
        return cls(**stored | {"layers": layers, "roles": checked_roles(stored.get("roles", {}))})


class NewerFormat(Exception):
    """Its argument is the version."""


# The JSON type of each field, and of its members.
_FORMS: dict[str, tuple[type, type]] = {
    "layers": (dict, dict),
    "reasons": (dict, str),
    "aliases": (dict, str),
    "training": (list, str),
    "held": (list, str),
    "orders": (dict, list),
    "roles": (dict, dict),
    "checksums": (dict, int),
}
_SINCE_VERSION_2 = ("held", "orders", "roles", "checksums")


def _checksum(stored: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())
