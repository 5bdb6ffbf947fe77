#!/usr/bin/env python
"""Times Stagewise's save and load beside stock DCP and the bare limit, on two ranks, and prints a table."""

import argparse
import gc
import os
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing

from checkpoint_benchmark.cases import CASES
from checkpoint_benchmark.measuring import Results, remove

RANKS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.23, help="the size of the weights and moments together")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds, after one to warm up")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        multiprocessing.start_processes(_run_rank, (Path(folder), options), nprocs=RANKS, start_method="fork")


def _run_rank(rank: int, folder: Path, options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // RANKS))
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    gc.disable()  # As torchtitan's trainer does. A full collection would land on a random contender.
    results = Results()
    for case in options.cases:
        (folder / case).mkdir(exist_ok=True)
        CASES[case](results, folder / case, options.gigabytes, options.rounds)
        remove(folder / case)
        gc.collect()
    if rank == 0:
        print(f"{options.gigabytes} GB on {RANKS} ranks, {options.rounds} rounds, torch {torch.__version__}\n")
        print(results.table())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
