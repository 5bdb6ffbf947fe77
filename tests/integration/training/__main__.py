"""Runs the scenarios and prints a table of results. `scripts/integration.sh` calls it."""

import argparse
import sys
import tempfile
import time
import traceback
from functools import partial

import torch

from tests.integration.training.scenarios import CHAIN, LAYOUTS, SCENARIOS, Suite


def main():
    parser = argparse.ArgumentParser(prog="scripts/integration.sh", description="Save and resume across layouts.")
    parser.add_argument("--gpu", action="store_true", help="run on CUDA with NCCL, leaving out what needs more GPUs")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the scenarios whose name has TEXT in it")
    options = parser.parse_args()
    most_ranks = torch.cuda.device_count() if options.gpu else 8
    if options.gpu and most_ranks < 2:
        parser.error(f"--gpu needs at least 2 GPUs, and this machine has {most_ranks}")

    with tempfile.TemporaryDirectory() as folder:
        suite = Suite(folder, options.gpu)
        chain = [name for name in CHAIN if LAYOUTS[name].ranks <= most_ranks]
        rows = [
            (f"chain of {len(chain)} layouts", max(LAYOUTS[n].ranks for n in chain), partial(suite.check_chain, chain))
        ]
        rows += [(str(scenario), scenario.ranks, partial(suite.check, scenario)) for scenario in SCENARIOS]
        rows = [row for row in rows if options.only in row[0]]
        if not rows:
            parser.error(f"no scenario has {options.only!r} in its name")
        print(
            "| Scenario | Ranks | Result | Tensor error | Loss error | Seconds |\n|---|---|---|---|---|---|", flush=True
        )
        results = [run(*row, most_ranks) for row in rows]
    print("\n" + ", ".join(f"{results.count(result)} {result}" for result in ("passed", "failed", "skipped")))
    return "failed" in results


def run(name, ranks, check, most_ranks):
    started, errors, result = time.monotonic(), None, "skipped"
    if ranks <= most_ranks:
        try:
            errors, result = check(), "passed"
        except AssertionError:
            traceback.print_exc()
            result = "failed"
    figures = " | ".join(f"{error:.1e}" for error in errors) if errors else "- | -"
    print(f"| {name} | {ranks} | {result} | {figures} | {time.monotonic() - started:.0f} |", flush=True)
    return result


if __name__ == "__main__":
    sys.exit(main())
