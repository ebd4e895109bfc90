#!/usr/bin/env bash
# Checks the Python with ruff and mypy, and the C++ with clang-format and clang-tidy.
# It needs libFuzzer's header, which `scripts/test_isas.sh install` fetches.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh models test lint
export PATH="$PWD/.venv/bin:$PATH"

ruff check .
ruff format --check .
mypy

git ls-files -z '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror
# Each header must compile by itself. The sets' own headers need their set's macros, and are the
# first thing that its source file includes.
git ls-files -z 'csrc/*.h' ':!csrc/ops' ':!csrc/kernels/simd/avx*' ':!csrc/kernels/simd/neon*' \
  ':!csrc/kernels/simd/x86*' ':!csrc/kernels/simd/vnni.h' ':!csrc/kernels/x86' ':!csrc/kernels/arm' \
  | xargs -0 -P "$(getconf _NPROCESSORS_ONLN)" -I {} \
  c++ -std=c++20 -Icsrc -fsyntax-only -w -include {} -x c++ /dev/null
torch="$(python -c 'import torch; print(torch.__path__[0])')"
{ printf 'csrc/ops/all.cpp\0'; git ls-files -z 'csrc/*.cpp' 'tests/*.cpp' 'examples/*.cpp' ':!csrc/ops'; } \
  | xargs -0 -P "$(getconf _NPROCESSORS_ONLN)" -I {} \
  clang-tidy --quiet {} -- -std=c++20 -Icsrc -isystem "$torch/include" \
  -isystem "$torch/include/torch/csrc/api/include" \
  -idirafter "$(clang++ -print-resource-dir)/include"
