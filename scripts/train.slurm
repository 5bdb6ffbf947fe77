#!/usr/bin/env bash
# Trains on several nodes. Submit it from the checkout, which all nodes must see, as they must the checkpoint folder:
#
#   CONFIG_FILE=train_configs/llama3_70b.toml sbatch --nodes 8 scripts/train.slurm [--section.key value ...]
#
#SBATCH --job-name=stagewise
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All of each node's memory. Even an exclusive job otherwise gets the cluster's default, which may be small.
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, the job saves and exits.
#SBATCH --signal=USR1@600
set -euo pipefail

export PET_NNODES=$SLURM_JOB_NUM_NODES
export PET_RDZV_BACKEND=c10d
export PET_RDZV_ID=$SLURM_JOB_ID
export PET_MAX_RESTARTS=${PET_MAX_RESTARTS:-3}
launch='exec ./run_llama_train.sh "$@"'
if [[ -z ${PET_RDZV_ENDPOINT:-} ]]; then
    # Slurm's name for a node need not resolve, and torchrun may not know the node's address as its own. So the first
    # node is reached as Slurm reaches it, and each launcher is told whether it hosts the rendezvous.
    nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
    address=$(scontrol show node "${nodes%%$'\n'*}" | grep -oP '\bNodeAddr=\K\S+')
    export PET_RDZV_ENDPOINT=$address:29500
    launch='PET_RDZV_CONF=is_host=$((SLURM_NODEID == 0))${PET_RDZV_CONF:+,$PET_RDZV_CONF} '$launch
fi
# One launcher a node starts all of its ranks, so it needs all cores. Once a launcher gives up, the others would only wait.
srun --cpu-bind=none --kill-on-bad-exit=1 bash -c "$launch" launcher "$@"
