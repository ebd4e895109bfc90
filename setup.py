"""Builds the operator library. It links no libpython, so a C++ program can load it too."""

import sys
from pathlib import Path

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

# Fusing a multiply with an add would change bits; the kernels write each FMA that they want.
COMPILE_FLAGS = ["-O3", "-g0", "-std=c++20", "-ffp-contract=off", "-fvisibility=hidden"]
# Python's own flags ask for wrapping signed arithmetic, which hinders loop optimization.
COMPILE_FLAGS += ["-fno-wrapv"]
LINK_FLAGS = []
if sys.platform == "linux":
    # Without OpenMP, at::parallel_for silently runs on one thread.
    COMPILE_FLAGS += ["-fopenmp"]
    LINK_FLAGS += ["-fopenmp"]

setup(
    ext_modules=[
        CppExtension(
            "torch_fakelowp._C",
            sources=sorted(str(path) for path in Path("csrc").rglob("*.cpp")),
            depends=sorted(str(path) for path in Path("csrc").rglob("*.h")),
            include_dirs=[str(Path("csrc").resolve())],
            extra_compile_args=COMPILE_FLAGS,
            extra_link_args=LINK_FLAGS,
            py_limited_api=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
