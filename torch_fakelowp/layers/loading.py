"""Checks a packed layer's entries in a state dict, before anything is changed."""

import json

import torch
from torch import Tensor

from ..native.description import Description, describe
from ..schemes.configs import Config


def encode_options(config: Config, relu: bool) -> Tensor:
    """The ``options`` buffer: canonical JSON."""
    text = json.dumps(config.to_dict() | {"relu": relu}, sort_keys=True, separators=(",", ":"))
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _options_text(options: Tensor) -> str:
    if options.dtype != torch.uint8:
        return f"options cast to {options.dtype}"
    return bytes(options.flatten().tolist()).decode(errors="replace")


def check_options(found: Tensor | None, expected: Tensor) -> None:
    if found is None:
        raise ValueError("the checkpoint has a packed weight without its options")
    theirs, ours = _options_text(found), _options_text(expected)
    if theirs != ours:
        raise ValueError(f"the checkpoint has {theirs}, but this layer has {ours}")


def check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(
            f"size mismatch: the checkpoint's {name} has shape {tuple(found)}, "
            f"but this layer's has {tuple(expected)}"
        )


def _scheme_of(header: Description) -> dict[str, object]:
    names = ("kind", "storage", "clamp", "inputs", "groups", "block", "outlier_bits")
    return {name: getattr(header, name) for name in names if getattr(header, name) is not None}


def check_packed(packed: Tensor, shape: tuple[int, int], sample: Tensor) -> None:
    """``sample`` is any weight that was packed under the layer's config."""
    header = describe(packed, verify=True)
    found, expected = _scheme_of(header), _scheme_of(describe(sample))
    if found != expected:
        raise ValueError(f"the checkpoint is packed as {found}, but this layer as {expected}")
    check_shape("weight", (header.out_features, header.in_features), shape)
