"""Builds the operator library. It links no libpython, so a C++ program can load it too."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup

OLDEST_TORCH = (2, 9)
INSTALL_TORCH = f"{sys.executable} -m pip install 'torch>={OLDEST_TORCH[0]}.{OLDEST_TORCH[1]}'"


def users_python_path() -> str:
    """pip replaces PYTHONPATH for an isolated build. On Linux, its own process has the user's."""
    installer = Path("/proc", str(os.getppid()))
    try:
        entries = os.fsdecode((installer / "environ").read_bytes()).split("\0")
        folder = (installer / "cwd").resolve()
    except OSError:
        return ""
    given = dict(entry.partition("=")[::2] for entry in entries).get("PYTHONPATH", "")
    return os.pathsep.join(str(folder / path) for path in given.split(os.pathsep) if path)


def reveal_users_packages() -> None:
    """pip's isolated build hides the user's torch, which is the one to build against."""
    environment = os.environ | {"PYTHONPATH": users_python_path()}
    environment.pop("PYTHONNOUSERSITE", None)
    query = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"]
    output = subprocess.run(query, env=environment, capture_output=True, text=True, check=True)
    sys.path += [
        path for path in json.loads(output.stdout.splitlines()[-1]) if path not in sys.path
    ]


reveal_users_packages()
try:
    import torch
    from torch.utils.cpp_extension import BuildExtension, CppExtension
except ModuleNotFoundError as error:
    sys.exit(
        f"torch_fakelowp is built against your torch, but: {error}.\n"
        f"Install it first: {INSTALL_TORCH}\n"
        "If you have it, add --no-build-isolation, or --no-isolation for python -m build."
    )
if torch.__version__ < OLDEST_TORCH:
    sys.exit(f"torch {torch.__version__} is too old for torch_fakelowp. Run: {INSTALL_TORCH}")


def assembles(compiler: str, instruction: str) -> bool:
    """RHEL 9 pairs a compiler that knows AVX-VNNI with an assembler that does not."""
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-x", "assembler", "-c", "-", "-o", f"{folder}/probe.o"]
        result = subprocess.run(command, input=instruction + "\n", text=True, capture_output=True)
    return result.returncode == 0


class Build(BuildExtension):
    def run(self) -> None:
        compiler = os.environ.get("CXX", "c++").split()[0]
        if shutil.which(compiler) is None:
            sys.exit(
                f"torch_fakelowp needs a C++20 compiler, and {compiler!r} was not found. Install "
                "GCC or Clang (apt install g++, or xcode-select --install), or set CXX."
            )
        if not assembles(compiler, "{vex} vpdpbusd %ymm0, %ymm1, %ymm2"):
            self.extensions[0].define_macros.append(("FAKELOWP_ASSEMBLER_LACKS_AVX_VNNI", "1"))
        self.force = True  # ninja knows better what has changed
        super().run()
        # Importing checks this, because loading the library under another torch can abort.
        library = Path(self.get_ext_fullpath("torch_fakelowp._C"))
        library.with_name("built_for_torch.txt").write_text(torch.__version__)


# These come after CFLAGS, and so undo a -ffast-math or -Ofast there. Even when linking, those would
# add code that makes the whole process flush subnormals.
link_flags = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations"]
# Fusing a multiply with an add would change bits; the kernels write each FMA that they want.
compile_flags = [*link_flags, "-ffp-contract=off", "-g0", "-std=c++20", "-fvisibility=hidden"]
# Python's own flags ask for wrapping signed arithmetic, which hinders loop optimization.
compile_flags += ["-fno-wrapv"]

core = (path for path in Path("csrc").rglob("*.cpp") if "ops" not in path.parts)
operators = CppExtension(
    "torch_fakelowp._C",
    sources=["csrc/ops/all.cpp", *sorted(map(str, core))],
    include_dirs=[str(Path("csrc").resolve())],
    # Unused, but another torch then makes ninja compile everything again.
    define_macros=[("FAKELOWP_TORCH", torch.__version__.partition("+")[0])],
    extra_compile_args=compile_flags,
    extra_link_args=link_flags,
    py_limited_api=True,
)
# Not libtorch itself, which would make a C++ program load the CUDA libraries too.
operators.libraries = ["c10", "torch_cpu"]
setup(
    ext_modules=[operators],
    cmdclass={"build_ext": Build},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
