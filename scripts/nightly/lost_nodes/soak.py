"""Kills, freezes, cuts off, replaces and adds nodes at random, and compares each job with an unbroken run. Needs root.

    python -m scripts.nightly.lost_nodes.soak --seeds 0 1 2 3 4 --events 10

Each seed is one job on two to four hosts. Even seeds have four stages, and odd ones two stages with two replicas. The
first node is never lost, since that ends a job, but its rank is killed and frozen like any other.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from scripts.nightly.lost_nodes.jobs import NARROW, SNAPSHOT_STEPS, Failure, Job, job_on_hosts, power_off, require

LEAST, MOST = 2, 4
EVENTS = ("kill a rank", "freeze a rank", "kill a node", "freeze a node", "cut a link", "replace a node", "add a node")


class Soak:
    def __init__(self, job: Job, seed: int, stages: int) -> None:
        self._job, self._chance, self._stages = job, random.Random(seed), stages
        self._alive = [job.start() for _ in range(MOST)]
        job.wait_for_steps(MOST, SNAPSHOT_STEPS + 1)

    def next_event(self) -> tuple[str, int]:
        """Cause one, and wait until the job trains on all the nodes that it can use. Returns the steps that it lost."""
        job, chance = self._job, self._chance
        impossible = {LEAST: ("kill a node", "cut a link"), MOST: ("add a node",)}.get(len(self._alive), ())
        event = chance.choice([event for event in EVENTS if event not in impossible])
        time.sleep(chance.uniform(0, 0.6))
        since, ranks_before = time.time(), self._ranks()
        self._cause(event, since)
        if event == "add a node" and self._ranks() == ranks_before:  # It stands by as a spare.
            job.wait_for("word from the new node", lambda: self._alive[-1].said("Running on"))
            return event, 0
        job.wait_for_steps(self._ranks(), 1, since)
        lost = max(job.steps_lost_before(step) for step in job.steps() if step["time"] > since)
        require(lost <= 2 * SNAPSHOT_STEPS, f"{event} lost {lost} steps")
        require(all(launcher.status() is None for launcher in self._alive), f"a healthy node ended after {event}")
        return event, lost

    def _cause(self, event: str, since: float) -> None:
        job, chance = self._job, self._chance
        last_round = job.steps()[-1]["round"]
        hosts = {record["host"] for record in job.records("started") if record["round"] == last_round}
        training = [launcher for launcher in self._alive if launcher.host.name in hosts]
        victim = chance.choice(training if event.endswith("rank") else training[1:])
        if event.endswith("rank"):
            [rank] = psutil.Process(victim.pid).children()
            os.kill(rank.pid, signal.SIGKILL if event == "kill a rank" else signal.SIGSTOP)
        elif event == "freeze a node":
            victim.host.signal_all(signal.SIGSTOP)
            job.wait_for("word of the frozen node", lambda: self._alive[0].said(f"Lost {victim.host.name}:", since))
            time.sleep(chance.uniform(0, 3))
            victim.host.signal_all(signal.SIGCONT)
        elif event == "kill a node":
            victim.host.signal_all(signal.SIGKILL)
        elif event == "cut a link":
            victim.host.cut_link()
            job.exit_status(victim)
        elif event == "replace a node":
            power_off(victim.host)
        if event in ("kill a node", "cut a link", "replace a node"):
            self._alive.remove(victim)
        if event in ("replace a node", "add a node"):
            self._alive.append(job.start())

    def _ranks(self) -> int:
        nodes = len(self._alive)
        return nodes if self._stages == MOST else nodes - nodes % self._stages


def run_job(folder: Path, seed: int, events: int) -> str:
    stages, outcomes = (MOST, 2)[seed % 2], []
    training = f"{NARROW} --parallelism.pipeline_parallel_degree {stages}"
    flags = f"--checkpoint.interval 15 --checkpoint.async_mode {('async', 'disabled')[seed // 2 % 2]}"
    with job_on_hosts(folder, f"{LEAST}:{MOST}", training, flags, timeout=5, PET_MAX_RESTARTS=events) as job:
        soak = Soak(job, seed, stages)
        for _ in range(events):
            outcomes.append(soak.next_event())
        error, steps = job.finish(), job.steps()[-1]["step"]
    kinds = ", ".join(f"{count} x {event}" for event, count in sorted(Counter(event for event, _ in outcomes).items()))
    return f"{kinds}; at most {max(lost for _, lost in outcomes)} steps lost; step {steps} within {error:.1e}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--events", type=int, default=10, help="For each seed.")
    arguments = parser.parse_args()
    folder, failures = Path(tempfile.mkdtemp(prefix="lost-nodes-")), 0
    for seed in arguments.seeds:
        started = time.monotonic()
        try:
            outcome = run_job(folder / str(seed), seed, arguments.events)
        except Failure as failure:
            outcome, failures = f"FAILED: {failure}. The logs are in {folder / str(seed)}", failures + 1
        print(f"- seed {seed} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
    if not failures:
        shutil.rmtree(folder)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
