"""The share of wall time that the trainer spends on steps that last, under random kills and with a slow shared store.

    python benchmarks/goodput.py [--seconds 600] [--stock-intervals 20 40 80]

Every contender runs the default job for the same time, and is killed at the same seeded moments.
docs/commands.md has the method.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[1]
JOB = "--training.steps 999999 --checkpoint.async_mode async --checkpoint.keep_latest_k 0"


class Launch(NamedTuple):
    started: float
    steps: list[tuple[int, float]]
    """Each step that it finished, and when."""


def launch(folder: Path, flags: str, until: float) -> Launch:
    """Run the job, and kill all its processes at ``until``."""
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT / "benchmarks")}
    command, started = [str(ROOT / "run_llama_train.sh"), *f"{JOB} {flags}".split()], time.monotonic()
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **output) as job:
        kill = threading.Timer(until - started, _kill, (job.pid,))
        kill.start()
        lines = [(line, time.monotonic()) for line in job.stdout]
        kill.cancel()
    if job.returncode != -signal.SIGKILL:
        sys.exit("The job ended by itself:\n" + "".join(line for line, _ in lines[-40:]))
    return Launch(started, [(int(found[1]), at) for line, at in lines if (found := re.search(r"step: +(\d+)", line))])


def _kill(launcher: int) -> None:
    process = psutil.Process(launcher)
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def measure(name: str, flags: str, lifetimes: list[float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        launches = []
        for number, lifetime in enumerate(lifetimes):
            launches.append(launch(Path(folder), flags, time.monotonic() + lifetime))
            shutil.rmtree(Path(folder, "local", str(number % 2)), ignore_errors=True)  # That node is replaced.
    done = [step for each in launches for step, _ in each.steps]
    # Few steps fall beside a save's work, and a machine's speed drifts, so each run gives its own time for a step.
    step_seconds = statistics.median(b[1] - a[1] for each in launches for a, b in itertools.pairwise(each.steps))
    starting = sum(each.steps[0][1] - each.started - step_seconds for each in launches if each.steps)
    useful, redone, total = done[-1] * step_seconds, (len(done) - done[-1]) * step_seconds, sum(lifetimes)
    shares = useful, redone, starting, total - useful - redone - starting
    print(
        f"| {name} | {step_seconds:.2f} s | " + " | ".join(f"{seconds / total:.0%}" for seconds in shares) + " |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="for each contender")
    parser.add_argument("--kills", type=int, default=9, help="within that time")
    parser.add_argument("--stock-intervals", type=int, nargs="*", default=[20, 40, 80], metavar="STEPS")
    parser.add_argument("--intervals", type=int, nargs=2, default=[10, 200], metavar=("LOCAL", "SHARED"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    weights = [chance.uniform(0.5, 1.5) for _ in range(options.kills + 1)]
    lifetimes = [options.seconds * weight / sum(weights) for weight in weights]
    print(f"Launches live {', '.join(f'{s:.0f}' for s in lifetimes)} s.\n")
    print("| Saver | A step | Useful | Steps done again | Starting | Saves and the rest |\n" + "|---" * 6 + "|")
    local, shared = options.intervals
    ours = f"--checkpoint.interval {shared} --checkpoint.local_folder local --checkpoint.local_interval {local}"
    name = f"Stagewise: a snapshot every {local} steps, a save every {shared}"
    measure(name, f"{ours} --experimental.custom_import goodput_benchmark.slow_store", lifetimes)
    for interval in options.stock_intervals:
        stock = f"--checkpoint.interval {interval} --experimental.custom_import goodput_benchmark.stock"
        measure(f"Stock DCP: `async_save` every {interval} steps", stock, lifetimes)


if __name__ == "__main__":
    main()
