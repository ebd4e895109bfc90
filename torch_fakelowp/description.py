"""Reads the header of a packed weight."""

import json
from dataclasses import dataclass, fields

from torch import Tensor

from .library import ops


@dataclass(frozen=True, repr=False)
class Description:
    """The header of a packed weight. Fields that do not apply to its kind are ``None``."""

    kind: str
    version: int
    out_features: int
    in_features: int
    nbytes: int
    storage: str | None = None
    clamp: bool | None = None
    groups: int | None = None
    blocking: tuple[int, int, int] | None = None
    zero_points: bool | None = None
    outlier_bits: int | None = None
    outliers: int | None = None
    block: tuple[int, int] | None = None
    index_bits: int | None = None
    blocks: int | None = None
    kept_blocks: int | None = None

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return "\n".join(f"{name:<13}{value}" for name, value in values if value is not None)


def describe(packed: Tensor, *, verify: bool = False) -> Description:
    """The header of a packed weight. With ``verify``, its checksum is checked too."""
    header = json.loads(ops._describe(packed, verify))
    for name in header.keys() & {"blocking", "block"}:
        header[name] = tuple(header[name])
    return Description(**header)
