"""The safetensors file that `save` writes. docs/format.md specifies it."""

import json
import os
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .manifest import VERSION, Manifest

_KEY = "torch_fakelowp"


def write_file(path: Path, tensors: dict[str, Tensor], manifest: Manifest) -> None:
    """Replaces ``path`` in one step, or not at all."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: its folder does not exist")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch()
        mode = (path if path.exists() else partial).stat().st_mode
        save_file(tensors, partial, {"format": "pt", _KEY: json.dumps(asdict(manifest))})
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(f"cannot save {path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _why_unreadable(path: Path, error: SafetensorError) -> str:
    with path.open("rb") as file:
        start = file.read(10)
    # A safetensors file starts with the 8-byte length of its JSON header.
    if any(start[4:8]) or not b'{"'.startswith(start[8:]):
        return "is not a safetensors file"
    return f"is truncated or damaged ({error})"


def open_file(path: Path) -> tuple[Any, Manifest]:
    """A safetensors reader, and the manifest."""
    path.open("rb").close()  # for Python's own errors, which name the file
    try:
        # Not mapped: the tensors are then aligned, and safe from later writes to the file.
        reader = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} {_why_unreadable(path, error)}") from None
    text = (reader.metadata() or {}).get(_KEY)
    if text is None:
        raise ValueError(f"{path} is a safetensors file, but torch_fakelowp.save did not write it")
    try:
        fields = json.loads(text)
        if fields["version"] <= VERSION:
            return reader, Manifest(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: its manifest cannot be read ({error})") from None
    raise ValueError(
        f"{path} has format version {fields['version']}, newer than this build's version "
        f"{VERSION}; upgrade torch_fakelowp"
    )
