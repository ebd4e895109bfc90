#!/usr/bin/env bash
# Makes .venv, installs the project's requirements and the named extras, and builds what changed.
# Usage: scripts/setup.sh [EXTRA...]
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"

for extra in base "$@"; do
  stamp=".venv/installed-$extra"
  cmp -s pyproject.toml "$stamp" && continue
  echo "Installing $extra requirements into .venv" >&2
  if [ "$extra" = base ]; then
    pip install --quiet "torch==${TORCH_VERSION:-2.13.0}" "setuptools>=77" ninja numpy
    # Writes the package's metadata, which lists the requirements, and builds nothing.
    python setup.py --quiet egg_info
  fi
  python - "$extra" >.venv/requirements.txt <<'PYTHON'
import sys
from importlib.metadata import Distribution

for requirement in Distribution.at("torch_fakelowp.egg-info").requires:
    name, _, marker = requirement.partition(";")
    if not marker or f'"{sys.argv[1]}"' in marker:
        print(name)
PYTHON
  pip install --quiet --requirement .venv/requirements.txt
  if [ "$extra" = test ]; then
    # Apart from the rest, since a torchvision for another build of torch would break imports.
    pip install --quiet --upgrade --no-deps --target .venv/apart timm torchvision
  fi
  cp pyproject.toml "$stamp"
done

library=torch_fakelowp/_C.abi3.so
if [ ! -e "$library" ] || [ -n "$(find csrc setup.py .venv/installed-base -newer "$library")" ]; then
  echo "Building the operators" >&2
  mkdir -p build
  python setup.py build_ext --inplace --build-temp build/objects >build/log.txt 2>&1 ||
    { cat build/log.txt >&2; exit 1; }
  touch "$library"
fi
# Lets the scripts and examples import the package from this folder.
pwd >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torch_fakelowp.pth"
