#!/usr/bin/env bash
# Creates .venv in the checkout and installs Stagewise into it. It does nothing if that is up to date.
# Usage: scripts/setup.sh [dev]     (dev adds what the tests need)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extra=${1:-}
stamp=.venv/.stagewise-installed
wanted="$(cksum <pyproject.toml) $PWD"
is_installed() { [[ -f $stamp && $(<"$stamp") =~ ^"$wanted "(dev|"$extra")$ ]]; }
is_installed && exit 0

if command -v flock >/dev/null; then # Several nodes may start at once from one shared checkout.
    exec 9<pyproject.toml
    flock 9 2>/dev/null || true
    is_installed && exit 0
fi

python=${PYTHON:-python3}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "Stagewise needs Python 3.11 or later. Set PYTHON to one, such as PYTHON=python3.11." >&2
    exit 2
fi
echo "Setting up $PWD/.venv. This takes a few minutes, once." >&2
[[ -x .venv/bin/pip ]] || "$python" -m venv .venv
# torch goes first and by version, or pip would settle on the newest release and download gigabytes twice.
.venv/bin/python -m pip install --quiet torch==2.13.0 >&2
if [[ $extra == dev ]]; then
    # s3fs allows few versions of botocore. Naming the matching boto3 spares pip a search through a hundred others.
    .venv/bin/python -m pip install --quiet s3fs >&2
    botocore=$(.venv/bin/python -c 'import botocore; print(botocore.__version__)')
    .venv/bin/python -m pip install --quiet "boto3<=$botocore" --editable ".[dev]" >&2
else
    .venv/bin/python -m pip install --quiet --editable . >&2
fi
echo "$wanted $extra" >"$stamp"
