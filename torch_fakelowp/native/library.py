"""Loads the native library, which registers ``torch.ops.fakelowp``."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]
_LIBRARY = _PACKAGE / "_C.abi3.so"


def _source() -> str:
    """Where this copy came from, as pip takes it."""
    if (_PACKAGE.parent / "csrc").is_dir():
        return f"--editable {shlex.quote(str(_PACKAGE.parent))}"
    for installed in metadata.distributions(name="torch_fakelowp"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "url" in origin and not origin["url"].endswith(".whl"):
            return shlex.quote("git+" * ("vcs_info" in origin) + origin["url"])
    return "SOURCE_FOLDER"


def _check_build() -> None:
    record = _PACKAGE / "built_for_torch.txt"
    built_for = record.read_text() if record.exists() and _LIBRARY.exists() else None
    if built_for is None:
        problem = f"torch_fakelowp in {_PACKAGE} is not built"
    # The part after "+" names the accelerator, which does not matter here.
    elif built_for.partition("+")[0] != torch.__version__.partition("+")[0]:
        problem = f"torch_fakelowp was built for torch {built_for}, but this is {torch.__version__}"
    else:
        return
    pip = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps --no-cache-dir"
    raise ImportError(f"{problem}. To build it for this torch, run:\n  {pip} {_source()}")


_check_build()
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
