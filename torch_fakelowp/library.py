"""Loads the native library, which registers ``torch.ops.fakelowp``."""

from pathlib import Path

import torch

_LIBRARY = Path(__file__).with_name("_C.abi3.so")

if not _LIBRARY.exists():
    raise ImportError(f"{_LIBRARY} is not built; run scripts/setup.sh in the source folder")
torch.ops.load_library(str(_LIBRARY))

ops = torch.ops.fakelowp


def library_path() -> str:
    """The shared library that a C++ program loads to get the operators."""
    return str(_LIBRARY)


def isa() -> str:
    """The kernel set in use: the fastest available, or the one that ``FAKELOWP_ISA`` names."""
    return ops._isa()


def available_isas() -> list[str]:
    """The kernel sets that this CPU can run, slowest first."""
    return ops._available_isas()
