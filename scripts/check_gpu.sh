#!/usr/bin/env bash
# Checks the library's CUDA paths on one GPU. It needs torch 2.11 or later, and no torchtitan.
# Usage: [PYTHON=python3] scripts/check_gpu.sh [--folder DIR] [--megabytes N]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

python=python3
[[ -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-$python}" -u "$root/scripts/check_gpu.py" "$@"
