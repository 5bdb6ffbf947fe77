"""Random launches of one run, each a process that may be killed at any change to a file, and what must hold after each.

python -m tests.unit.reliability.random_launches --launches 1000
"""

import argparse
import contextlib
import gc
import itertools
import json
import logging
import math
import os
import random
import shutil
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

import stagewise
from stagewise import Checkpointer, KeepBest
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.run.local_tier.folder import SnapshotFolder
from tests.unit.reliability.runs import Run, damage, tree

LAUNCHES_OF_A_RUN = 25
ROLES = ["trainer"] * 6 + ["no optimizer", "no optimizer", "reader", "no resume", "rollback"]
DISKS = ["mounted"] * 6 + ["not mounted", "not given"]
KILLED = 9


@dataclass
class Launch:
    role: str
    disk: str
    is_moved: bool
    background: bool
    slow_store: bool
    rules: dict
    calls: list
    diverges_at: float
    killed_at: float
    back_to: int | None

    @classmethod
    def draw(cls, rng, steps):
        role, best = rng.choice(ROLES), KeepBest(rng.choice(["loss", "loss", "los"]), rng.randint(1, 2))
        calls = [rng.choice(["save", "snapshot", "snapshot"]) for _ in range(rng.choice([0, 1, 3, 5, 6]))]
        return cls(
            role=role,
            disk=rng.choice(DISKS),
            is_moved=rng.random() < 0.1,
            background=rng.random() < 0.5,
            slow_store=rng.random() < 0.5,
            rules={
                "keep": rng.choice([1, 1, 2]),
                "keep_every": rng.choice([0, 0, 3, 5]),
                "keep_best": rng.choice([None, best]),
            },
            calls=[] if role == "reader" else calls,
            diverges_at=rng.randint(0, 3) if rng.random() < 0.2 else math.inf,
            killed_at=rng.randint(0, 20 + 50 * len(calls)) if rng.random() < 0.6 else math.inf,
            back_to=rng.choice(steps[-2:]) if role == "rollback" and steps else None,
        )


def loss_at(step):
    return random.Random(step).random()


def run_launch(launch, shared, local, say):
    """The state at a step follows from its number, so every launch that is whole computes the same."""
    run, is_whole = Run([0], width=2), launch.role != "no optimizer"
    checkpointer = Checkpointer(
        shared,
        model=run.model,
        optimizer=run.optimizer if is_whole else None,
        local_folder=None if launch.disk == "not given" else local,
        background=launch.background,
        read_only=launch.role == "reader",
        on_saved=lambda step, _: say("saved" if step in own_saves else "completed", step, checkpointer.steps()),
        **launch.rules,
    )
    own_saves = set()  # Any other step is an earlier launch's snapshot, and was not saved under these rules.
    with checkpointer:
        say("rolling back", launch.back_to)
        report = None if launch.role == "no resume" else checkpointer.resume(launch.back_to, require_optimizer=False)
        snapshot = None
        say("resumed")
        for position, call in enumerate(launch.calls):
            step, diverged = (report.step if report else 0) + position + 1, position >= launch.diverges_at
            run.go_to(step)
            if diverged:
                run.model["0"].weight.data[0, 0] = math.nan
            say("saving", step)
            try:
                if call == "save" or launch.disk == "not given":
                    own_saves.add(step)
                    checkpointer.save(step, extra={"state": step}, metrics={"loss": loss_at(step)})
                else:
                    checkpointer.snapshot(step, extra={"state": step})
            except stagewise.StagewiseError as error:  # A loop that goes on regardless is the worst case.
                assert diverged or launch.role == "no resume", error
                say("refused")
                continue
            if launch.disk == "mounted":  # In the background, a snapshot is whole once the next call has returned.
                done, snapshot = snapshot if launch.background else (step, call), (step, call)
                if done:
                    say("snapshot", *done)


def in_a_process(launch, shared, local):
    """Returns what the launch said before it ended, and whether it was killed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        write, status = os.write, 1
        try:
            torch.set_num_threads(1)
            logging.disable()
            gc.disable()  # A collection would copy every page of the parent.
            arm(launch)
            run_launch(launch, shared, local, lambda *event: write(writing, json.dumps(event).encode() + b"\n"))
            status = 0
        except BaseException:
            write(writing, json.dumps(["failed", traceback.format_exc()]).encode() + b"\n")
        finally:
            os._exit(status)
    os.close(writing)
    with open(reading) as pipe:
        events = [json.loads(line) for line in pipe]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED), events[-1][1]
    return events, status == KILLED


def arm(launch):
    changes, begin = itertools.count(), commit.begin

    def mortal(call):
        return lambda *a, **k: os._exit(KILLED) if next(changes) >= launch.killed_at else call(*a, **k)

    for name in ("open", "write", "replace", "rename", "unlink", "mkdir", "rmdir", "link"):
        setattr(os, name, mortal(getattr(os, name)))
    os.fsync = lambda _: None  # A kill, unlike a power cut, loses no write.
    if launch.slow_store and launch.background:
        commit.begin = lambda store: (isinstance(store, SnapshotFolder) or time.sleep(0.1), begin(store))[1]


class Promises:
    """What the launches so far were told is safe. It knows nothing of how the library keeps that."""

    def __init__(self):
        self.whole = self.whole_in_shared = 0
        self.milestones, self.owed = set(), set()
        self.best_loss = math.inf

    def hear(self, launch, events):
        is_whole, period = launch.role != "no optimizer", launch.rules["keep_every"]
        for event, *values in events:
            if event == "rolling back" and (step := values[0]) is not None:
                self.whole = self.whole_in_shared = min(self.whole_in_shared, max(self.whole_steps(step), default=0))
                self.milestones = {milestone for milestone in self.milestones if milestone <= step}
                self.owed, self.best_loss = set(), math.inf
            elif event == "resumed" and launch.disk == "mounted" and launch.role not in ("reader", "no resume"):
                self.milestones, self.owed = self.milestones | self.owed, set()
            elif event == "saving" and launch.disk != "mounted":  # Its commit ends the snapshots that it cannot see.
                self.whole, self.owed = self.whole_in_shared, set()
            elif event == "snapshot":
                step, call = values
                self.whole = max(self.whole, step * is_whole)
                if call == "save" and period and step % period == 0:
                    self.owed.add(step)
            elif event == "saved":
                step, steps = values
                self.whole_in_shared = max(self.whole_in_shared, step * is_whole)
                self.whole = max(self.whole, step * is_whole)
                self.milestones |= {each for each in steps if period and each % period == 0}
                if launch.rules["keep_best"] and launch.rules["keep_best"].metric == "loss":
                    self.best_loss = min(self.best_loss, loss_at(step))

    def whole_steps(self, at_most):
        return [step for step, is_whole in self.steps.items() if is_whole and step <= at_most]

    def check(self, shared, local):
        self.steps, losses = {}, [math.inf]
        for folder in shared.glob("step-*"):
            if (folder / "stagewise.json").exists():
                step, run = int(folder.name[5:]), Run([0], width=2)
                report = stagewise.load(folder, model=run.model, optimizer=run.optimizer, require_optimizer=False)
                self.steps[step] = is_whole_at(step, run, report)
                losses.append(report.metrics.get("loss", math.inf))
        assert self.milestones <= self.steps.keys(), "a milestone has vanished"
        assert min(losses) <= self.best_loss, "the best step has vanished"
        newest = max(self.whole_steps(math.inf), default=0)
        assert newest >= self.whole_in_shared, "the shared folder has lost its newest whole step"
        run = Run([0], width=2)
        with run.checkpointer(shared, local_folder=local, read_only=True) as reader:
            if (report := reader.resume(require_optimizer=False)) and is_whole_at(report.step, run, report):
                newest = max(newest, report.step)
        assert newest >= self.whole, "the last step that was reported as saved is lost"


def is_whole_at(step, run, report):
    assert torch.equal(run.model["0"].weight, Run([0], width=2).go_to(step).model["0"].weight), f"step {step} is wrong"
    if report.has_optimizer:
        run.assert_at(step)
    return report.has_optimizer


@contextlib.contextmanager
def unmounted(local):
    local.mkdir(exist_ok=True)
    disk = local.rename(local.with_name("disk"))
    local.symlink_to("nowhere")
    yield
    local.unlink()
    disk.rename(local)


def run_launches(folder, seed, launches):
    """Returns how often each case came up."""
    rng, promises, counts = random.Random(seed), Promises(), Counter()
    shared, local = folder / "run", folder / "nvme"
    shared.mkdir()
    promises.check(shared, local)
    for number in range(launches):
        launch = Launch.draw(rng, sorted(promises.steps))
        if launch.is_moved:
            shared = shared.rename(folder / f"run-{number}")
        if rng.random() < 0.1 and (shared / "stagewise-snapshots.json").exists():
            damage(shared, "stagewise-snapshots.json", "cut")
            counts["records cut short"] += 1
        before = tree(folder)
        try:
            with unmounted(local) if launch.disk == "not mounted" else contextlib.nullcontext():
                events, was_killed = in_a_process(launch, shared, local)
            assert launch.role != "reader" or was_killed or tree(folder) == before, "a reader changed something"
            promises.hear(launch, events)
            promises.check(shared, local)
        except Exception as error:
            error.add_note(f"Seed {seed}, launch {number}: {launch}")
            raise
        counts.update(["launches", launch.role, f"disk {launch.disk}"], kills=was_killed, moves=launch.is_moved)
        counts.update(event for event, *_ in events if event in ("saved", "snapshot", "completed", "refused"))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter()
    torch.set_num_threads(1)  # Forking is safe only while there is no thread pool.
    logging.disable()
    for seed, done in enumerate(range(0, options.launches, LAUNCHES_OF_A_RUN), options.seed):
        folder = Path(tempfile.mkdtemp())  # It stays after a failure.
        counts += run_launches(folder, seed, min(LAUNCHES_OF_A_RUN, options.launches - done))
        shutil.rmtree(folder)
    print(json.dumps(dict(sorted(counts.items()))))


if __name__ == "__main__":
    main()
