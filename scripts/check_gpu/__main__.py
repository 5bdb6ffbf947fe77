"""Checks the library's CUDA paths: on one GPU, and then over NCCL on all of the node's, if it has several.

It exits 0 if no check fails, 1 if one does, and 2 if there is no GPU. `--device cpu` runs the same code over gloo,
which tests this script and says nothing about CUDA.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, spawn

from scripts.check_gpu.running import exit_with_outcome, run_rank


def main() -> int:
    parser = argparse.ArgumentParser(prog="check_gpu.sh", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--ranks", type=int, help="for the checks across ranks; by default one for each GPU")
    parser.add_argument("--folder", help="where to write; it needs room for three times the state")
    parser.add_argument("--megabytes", type=float, default=1600, help="the size of the state that is saved")
    options = parser.parse_args()
    gpus = torch.cuda.device_count() if options.device == "cuda" and torch.cuda.is_available() else 0
    if options.device == "cuda" and not gpus:
        print(f"No GPU: torch {torch.__version__} finds no CUDA device. Nothing was checked.", file=sys.stderr)
        return 2
    ranks = max(1, gpus) if options.ranks is None else options.ranks
    if ranks < 1 or 0 < gpus < ranks:
        parser.error(f"--ranks is {ranks}. Give 1 or more, and no more than there are GPUs.")

    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(0) if gpus else 'the CPU'}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        settings = options.device, Path(folder), options.megabytes
        failed = run_rank(0, 1, *settings)
        if ranks == 1:
            print("With one rank, nothing was sent between devices.")
            return 1 if failed else 0
        print(f"\n{ranks} ranks over {'NCCL' if gpus else 'gloo'}")
        try:
            spawn(exit_with_outcome, (ranks, *settings), nprocs=ranks)
        except (ProcessExitedException, ProcessRaisedException) as error:
            print(error, file=sys.stderr)
            return 1
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
