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
pytest tests/unit
pytest tests/integration --durations=15
