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
# pip would compile bytecode on one core, between its installs. Here that runs beside them, and leaves out test suites.
install() { .venv/bin/python -m pip install --quiet --no-compile "$@" >&2; }
compile() { .venv/bin/python -W ignore -m compileall -qq -x '/site-packages/.*/tests/' "$@" || true; }
# torch goes first and by version, or pip would settle on the newest release and download gigabytes twice.
install torch==2.13.0
compile .venv/lib/*/site-packages/{torch,sympy,networkx} &
install --editable .
if [[ $extra == dev ]]; then
    # The tests must read tokenizers with the versions that a plain install gets, so no extra may change those.
    mapfile -t plain < <(.venv/bin/python -m pip freeze | grep -E '^(tokenizers|transformers|fsspec)==')
    # s3fs allows few versions of botocore. Naming the matching boto3 spares pip a search through a hundred others.
    install s3fs "${plain[@]}"
    botocore=$(.venv/bin/python -c 'import botocore; print(botocore.__version__)')
    install "boto3<=$botocore" "${plain[@]}" --editable ".[dev]"
fi
wait
compile -j 0 .venv/lib
echo "$wanted $extra" >"$stamp"
