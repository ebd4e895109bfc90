"""The safetensors file that `save` writes. docs/format.md specifies it."""

import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..native.description import describe
from .manifest import VERSION, Manifest, NewerFormat
from .replacing import replacing

_KEY = "torch_fakelowp"


def _checksum(tensor: Tensor) -> int:
    """Over its type and shape too, which damage to the file's header could change."""
    form = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    data = tensor.cpu().reshape(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return zlib.crc32(data.numpy().data, zlib.crc32(form.encode()))


def write_file(path: Path, tensors: dict[str, Tensor], manifest: Manifest) -> None:
    """The tensors must be contiguous."""
    manifest = replace(manifest, checksums={name: _checksum(t) for name, t in tensors.items()})
    try:
        with replacing(path) as partial:
            # One entry only: safetensors would write several in a random order.
            save_file(tensors, partial, {_KEY: manifest.to_json()})
    except (SafetensorError, OSError) as error:
        raise OSError(f"cannot save {path}: {getattr(error, 'strerror', None) or error}") from None


def _why_unreadable(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        start = file.read(10)
    # A safetensors file starts with the 8-byte length of its JSON header.
    if any(start[4:8]) or not b'{"'.startswith(start[8:]):
        return "is not a safetensors file"
    return f"is truncated or damaged ({error})"


def _read_manifest(path: Path, metadata: dict[str, str]) -> Manifest:
    if _KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file, but torch_fakelowp.save did not write it")
    try:
        return Manifest.from_json(metadata[_KEY])
    except NewerFormat as newer:
        raise ValueError(
            f"{path} has format version {newer}, newer than this build's version {VERSION}; "
            "upgrade torch_fakelowp"
        ) from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} has a manifest that cannot be read: {error}") from None


class ModelFile:
    """An open file. Use it in a ``with`` statement."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise OSError(f"cannot read {path}: it is a device, pipe or socket, not a regular file")
        path.open("rb").close()  # for Python's own errors, which name the file
        try:
            # Not mapped, so that the tensors are safe from later writes to the file.
            self._reader = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"{path} {_why_unreadable(path, error)}") from None
        self.manifest = _read_manifest(path, self._reader.metadata() or {})
        self.names = list(self._reader.keys())

    def __enter__(self) -> "ModelFile":
        return self

    def __exit__(self, *error: Any) -> None:
        self._reader.__exit__(*error)

    def check_names(self) -> None:
        checksums = self.manifest.checksums.keys()
        if self.manifest.version > 1 and checksums != set(self.names):
            if lost := checksums - set(self.names):
                raise ValueError(f"it lacks {min(lost)}")
            raise ValueError(f"its manifest lacks {min(set(self.names) - checksums)}")

    def read(self, name: str) -> Tensor:
        tensor = self._reader.get_tensor(name)
        if self.manifest.version > 1 and _checksum(tensor) != self.manifest.checksums[name]:
            raise ValueError(f"its tensor {name} is damaged: the checksum does not match")
        if order := self.manifest.orders.get(name):
            return torch.empty_permuted(
                tensor.shape, order, dtype=tensor.dtype, device="cpu"
            ).copy_(tensor)
        return tensor

    def verify(self) -> None:
        """Reads every tensor in turn. In version 1, only packed weights have checksums."""
        self.check_names()
        packed = {f"{name}.packed".removeprefix(".") for name in self.manifest.layers}
        for name in self.names:
            tensor = self.read(name)
            try:
                if name in packed:
                    describe(tensor, verify=True)
            except RuntimeError as error:
                raise ValueError(f"its tensor {name} cannot be used: {error}") from None
