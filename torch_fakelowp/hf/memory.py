"""Keeps the peak memory of loading near the size of the packed model."""

import ctypes
from collections.abc import Iterable

from safetensors import safe_open
from torch import Tensor

from ..layers.loading import aligned
from ..native.description import describe

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def return_freed_memory() -> None:
    """glibc would keep each freed float weight as a hole between packed ones."""
    if _malloc_trim is not None:
        _malloc_trim(0)


class UnmappedReader:
    """transformers gives views of a mapped file, and copying one would leave its pages resident."""

    def __init__(self, files: Iterable[str]) -> None:
        readers = [safe_open(f, "pt", backend="pread") for f in files if f.endswith(".safetensors")]
        self._readers = {key: reader for reader in readers for key in reader.keys()}  # noqa: SIM118

    def packed_layers(self) -> set[str]:
        """The names of the layers whose weights are stored as bytes."""
        keys = (key for key in self._readers if key.endswith(".weight"))
        in_bytes = (key for key in keys if self._readers[key].get_slice(key).get_dtype() == "U8")
        return {key.removesuffix(".weight") for key in in_bytes}

    def has_packed_weights(self) -> bool:
        """Other libraries store weights as bytes too, so this reads the header of one."""
        try:
            key = f"{min(self.packed_layers())}.weight"
            return bool(describe(aligned(self._readers[key].get_tensor(key))))
        except (RuntimeError, ValueError):
            return False

    def copy_of(self, view: Tensor, key: str | None) -> Tensor:
        """An aligned one. A tied weight may be stored under another key than its own."""
        return aligned(self._readers[key].get_tensor(key) if key in self._readers else view)
