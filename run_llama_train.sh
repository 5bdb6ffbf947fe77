#!/usr/bin/env bash
# Trains a job, or resumes it from its checkpoint folder.
#
#   NGPU=2 CONFIG_FILE=train_configs/debug_model.toml LOG_RANK=0 ./run_llama_train.sh [--section.key value ...]
#
# NGPU         ranks on this node. Default: all GPUs or, on CPU, as many as the config needs.
# CONFIG_FILE  the job's TOML file. Default: train_configs/debug_model.toml.
# LOG_RANK     the ranks whose log is shown, such as 0,1. Default: 0.
# PYTHON       the interpreter to try first. Default: python3.
# PET_*        torchrun's options, such as PET_MAX_RESTARTS=3 or PET_NNODES=2.
set -euo pipefail
root=$(cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")" && pwd)

python=${PYTHON:-python3}
importable='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, ["stagewise", "torchtitan", "torch"])))'
if ! "$python" -P -c "$importable" 2>/dev/null; then
    "$root/scripts/setup.sh"
    python=$root/.venv/bin/python
fi

config=${CONFIG_FILE:-$root/train_configs/debug_model.toml}
if [[ ! -e $config && -e $root/$config ]]; then
    config=$root/$config
fi
launch='import gc; gc.disable(); from torchtitan.stagewise.launch import run; run()'
exec "$python" -u -c "$launch" --job.config_file "$config" "$@"
