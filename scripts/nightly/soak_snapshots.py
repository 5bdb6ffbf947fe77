"""Kill a job of two nodes at random moments, harm its local folders, and check what the next launch resumes.

    python scripts/nightly/soak_snapshots.py --kills 200

docs/commands.md has the protocol. The exit status is 1 after a wrong resume, a failed one, a hang or too large a loss.
"""

import argparse
import json
import multiprocessing
import os
import random
import select
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from soak import Stage, warm_up
from stagewise import Checkpointer, SaveSchedule

RANKS, NODES = 4, 2
SHARED_INTERVAL = 10
HANG_SECONDS = 60
HARMS = ("none", "none", "wipe one", "wipe one", "damage one", "damage one", "wipe both")
FAILURES = ("wrong", "failed", "hung", "lost too much")


def run_rank(rank: int, work: Path, background: bool, replicas_apart: bool, pipe: int) -> None:
    """Two stages with two replicas each. Every step ends in a snapshot, and every tenth in a save."""

    def say(event: str, value: object) -> None:
        os.write(pipe, f"{json.dumps([event, value])}\n".encode())

    os.dup2(os.open(work / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    timeout = timedelta(seconds=10 * HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{work}/rendezvous", timeout, RANKS, rank)
    stage = Stage(rank % 2 if replicas_apart else rank // 2, 2)
    options = {"keep": 2, "background": background, "on_saved": lambda step, _: say("saved", step)}
    try:
        schedule = SaveSchedule(SHARED_INTERVAL, snapshot_every_steps=1)
        checkpointer = Checkpointer(work / "run", model=stage, local_folder=work / f"node{rank // 2}", **options)
        report = checkpointer.resume()
    except Exception:
        say("resumed", ["failed", None])
        raise
    step = report.step if report else 0
    is_right = not report or (stage.is_at(step) and report.per_rank == {"own": [rank, step]})
    say("resumed", [step if is_right else "wrong", report.tier if report else "neither"])
    while True:
        step += 1
        stage.go_to(step)
        say("reached", step)
        save = checkpointer.save if schedule.decide(step).save else checkpointer.snapshot
        save(step, per_rank={"own": [rank, step]})


def launch_and_kill(work: Path, window: float, chance: random.Random) -> dict[str, list[Any]]:
    """What the ranks said, by event."""
    (work / "rendezvous").unlink(missing_ok=True)
    reading, writing = os.pipe()
    settings = work, chance.random() < 0.7, chance.random() < 0.5, writing
    fork, said = multiprocessing.get_context("fork"), b""
    ranks = [fork.Process(target=run_rank, args=(rank, *settings)) for rank in range(RANKS)]
    try:
        for process in ranks:
            process.start()
        os.close(writing)
        if chance.random() < 0.1:  # In the resume itself.
            time.sleep(chance.uniform(0, window))
        else:
            while said.count(b"resumed") < RANKS:
                if not select.select([reading], [], [], HANG_SECONDS)[0] or not (more := os.read(reading, 1 << 16)):
                    return {"resumed": [["hung", None]]}
                said += more
            time.sleep(chance.uniform(0, window))
        chance.choice(ranks).kill()
        time.sleep(chance.choice([0, 0.1]))  # A launcher takes a moment to notice, and meanwhile the others react.
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()
        with open(reading, "rb") as pipe:
            late = pipe.read()
    events: dict[str, list[Any]] = {}
    for event, value in map(json.loads, (said + late).splitlines()):
        if said or value != ["failed", None]:  # A kill in the resume makes the other ranks' fail.
            events.setdefault(event, []).append(value)
    return events


def harm_nodes(work: Path, harm: str, chance: random.Random) -> set[int]:
    nodes = set(range(NODES)) if harm == "wipe both" else set() if harm == "none" else {chance.randrange(NODES)}
    for folder in (work / f"node{node}" for node in nodes):
        if harm.startswith("wipe"):
            shutil.rmtree(folder, ignore_errors=True)
            continue
        files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
        for path in chance.sample(files, min(3, len(files))):
            raw = bytearray(path.read_bytes())
            raw[chance.randrange(len(raw))] ^= 1 << chance.randrange(8)
            path.write_bytes(chance.choice([raw, raw, raw[: len(raw) // 2]]))
    return nodes


def soak(work: Path, options: argparse.Namespace) -> Counter[str]:
    """Each launch checks the kills before it. A resume gives each file its second copy back."""
    counts: Counter[str] = Counter()
    reached = kept = shared = 0
    harmed: set[int] = set()
    for launch in range(options.kills + 1):
        chance = random.Random(f"{options.seed} {launch}")
        events = launch_and_kill(work, options.window, chance)
        if resumed := events.get("resumed"):
            step, tier = resumed[0]
            promised = shared if len(harmed) == NODES else max(shared, kept, reached - 2)
            failure = next((found for found, _ in resumed if found in FAILURES), None)
            failure = failure or ("wrong" if resumed != resumed[:1] * len(resumed) else None)
            if failure := failure or ("lost too much" if step < promised else None):
                print(f"Launch {launch}: {resumed}, promised {promised}.\n{(work / 'log').read_text()[-3000:]}")
                return counts + Counter([failure])
            counts.update([f"resumed from {tier}", *([f"lost {reached - step}"] if len(harmed) < NODES else [])])
            harmed, kept, reached = set(), step, max([step, *events.get("reached", ())])
        shared = max([shared, *events.get("saved", ())])
        if launch < options.kills:
            harm = chance.choice(HARMS)
            harmed |= harm_nodes(work, harm, chance)
            counts.update(["kills", f"harm: {harm}"])
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--window", type=float, default=1.0, help="the longest random delay of a kill, in seconds")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Forking is safe only while there is no thread pool.
    warnings.simplefilter("ignore")
    warm_up()
    with tempfile.TemporaryDirectory() as folder:
        counts = soak(Path(folder), options)
    print(json.dumps(dict.fromkeys(FAILURES, 0) | dict(sorted(counts.items()))))
    return int(any(counts[failure] for failure in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
