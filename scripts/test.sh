#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh models test
# Threads that spin while they wait would starve the other test processes.
export OMP_WAIT_POLICY=passive
PATH="$PWD/.venv/bin:$PATH" exec python -m pytest "$@"
