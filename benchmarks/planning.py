"""What the index of a Llama-3-405B checkpoint costs: the coordinator's plan and commit, and one rank's open.

The ranks are synthetic, and the code that runs is the product's, beside stock DCP's. Both sides start from all ranks'
reports in memory, so neither is charged for sending them. Ours include the audit.

    python benchmarks/planning.py [--ranks 1024 2048 4096 8192] [--no-pp 8192]
"""

import argparse
import math
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from planning_benchmark import ours, stock
from planning_benchmark.job import LAYERS, TP, llama_layout
from planning_benchmark.measuring import OpenCost, SaveCost, in_new_process

PP = 8
COLUMNS = "Ranks | Saver | Shards | First plan | First commit | Repeated plan and commit | Memory | Manifest | Open"


def print_row(
    saver: str, save: Callable[..., SaveCost], open_share: Callable[..., OpenCost], ranks: int, pp: int, layers: int
) -> int:
    """Returns how many shards were written."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder), ranks, llama_layout(layers, pp)
        saved, opened = in_new_process(save, *job), in_new_process(open_share, *job)
        manifest = Path(folder, "repeated", "stagewise.json")
        size = f"{manifest.stat().st_size / 1e3:.0f} kB" if manifest.exists() else ""
    times = " | ".join("" if math.isnan(seconds) else f"{seconds:.2f} s" for seconds in saved[:3])
    figures = f"{saved.peak_bytes / 1e6:,.0f} MB | {size} | {opened.seconds:.2f} s, {opened.peak_bytes / 1e6:,.0f} MB"
    print(f"| {ranks:,}, PP={pp} | {saver} | {saved.chunks:,} | {times} | {figures} |", flush=True)
    return saved.chunks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1024, 2048, 4096, 8192], help="with PP=8")
    parser.add_argument("--no-pp", type=int, nargs="*", default=[], metavar="RANKS", help="the commit and open alone")
    parser.add_argument("--stock-up-to", type=int, default=1024, metavar="RANKS", help="it takes minutes beyond that")
    parser.add_argument("--layers", type=int, default=LAYERS, help="fewer make a quick run")
    options = parser.parse_args()
    if any(size < 128 or size % (PP * TP) for size in options.ranks + options.no_pp) or options.layers < PP - 2:
        parser.error(f"ranks are multiples of {PP * TP} from 128 up, and --layers is at least {PP - 2}")
    print(f"{options.layers} layers, torch {torch.__version__}, Python {platform.python_version()}\n")
    print(f"| {COLUMNS} |\n|{'---|' * 9}")
    for size in options.ranks:
        job = size, PP, options.layers
        written = print_row("Stagewise", ours.measure_save, ours.measure_open, *job)
        if (
            size <= options.stock_up_to
            and print_row("Stock DCP", stock.measure_save, stock.measure_open, *job) != written
        ):
            sys.exit("The two sides did not plan the same save.")
    for size in options.no_pp:
        print_row("Stagewise", ours.measure_commit_alone, ours.measure_open, size, 1, options.layers)


if __name__ == "__main__":
    main()
