#!/usr/bin/env bash
# Sets up .venv, then runs the linters and the tests.
# Usage: scripts/test.sh [pytest arguments]     (with arguments, only pytest runs)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh dev
export PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # Hundreds of processes import the same modules.
if (($#)); then
    exec pytest "$@"
fi

ruff check .
ruff format --check .

# These two take a core's idle moments, while the tests wait for processes and disks.
report=$(mktemp)
trap 'rm -f "$report"' EXIT
{ nice mypy && lint-imports; } >"$report" 2>&1 &
checks=$!

# Files are dealt out in order, and the short unit tests come last, so that both workers end together.
status=0
pytest tests/integration tests/unit -m "not nightly" --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations=15 || status=$?
wait "$checks" || status=$?
cat "$report"
exit "$status"
