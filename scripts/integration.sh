#!/usr/bin/env bash
# Runs every save-and-resume scenario through run_llama_train.sh and prints a table of results.
# Usage: scripts/integration.sh [--gpu] [--only TEXT]
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/setup.sh dev
exec .venv/bin/python -m tests.integration.training "$@"
