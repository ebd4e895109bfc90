#!/usr/bin/env bash
# Sets up, then times a pretrained model, optimized and converted. Takes --model NAME_OR_FOLDER.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
"$root/scripts/setup.sh" models
exec "$root/.venv/bin/python" -m torch_fakelowp demo "$@"
