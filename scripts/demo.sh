#!/usr/bin/env bash
# Sets up, then runs a pretrained model through each kind of layer. Takes --model NAME_OR_FOLDER.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
"$root/scripts/setup.sh" models
exec "$root/.venv/bin/python" -m torch_fakelowp demo "$@"
