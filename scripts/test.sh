#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests.
# Usage: scripts/test.sh [pytest arguments]     (with arguments, only pytest runs)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh dev
export PATH=$PWD/.venv/bin:$PATH
if (($#)); then
    exec pytest "$@"
fi

ruff check .
ruff format --check .
mypy
lint-imports
python -m compileall -q stagewise torchtitan # Over a hundred jobs import these.
# A job spends much of its time starting up on one core, so two files run side by side, and idle threads must not spin.
export OMP_WAIT_POLICY=passive
pytest tests/unit --numprocesses 2 --dist loadfile
pytest tests/integration --numprocesses 2 --dist loadfile --durations=15
