#!/usr/bin/env bash
# Checks the library's CUDA paths on one GPU, and over NCCL if there are several.
# It needs torch 2.11 or later, and no torchtitan.
# Usage: [PYTHON=python3] scripts/check_gpu.sh [--ranks N] [--folder DIR] [--megabytes N]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

python=python3
[[ -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-$python}" -u -m scripts.check_gpu "$@"
