"""Kill a saving loop at random moments, and check after each kill what the next launch resumes.

    python scripts/nightly/soak.py --kills 200

Stagewise and stock DCP get the same state, ranks and seeded kills. docs/commands.md has the protocol.
The exit status is 1 if Stagewise lost a reported step, failed to load, or loaded a wrong tensor.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from stagewise import Checkpointer

KEEP = 2
TIMEOUT_SECONDS = 120
FAILURES = ("lost", "unloadable", "wrong")
COLUMNS = ("kills", "saves", "intact", *FAILURES)


class Stage(torch.nn.Module):
    """One rank's tensors. Every element follows from the step, so a mix of two steps shows."""

    def __init__(self, rank: int, megabytes: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(rank)
        self.bases = [torch.rand(1 << 18, generator=generator) for _ in range(megabytes)]
        for number, base in enumerate(self.bases):
            self.register_parameter(f"rank{rank}_{number}", torch.nn.Parameter(torch.zeros_like(base)))

    @torch.no_grad()
    def go_to(self, step: int) -> None:
        for weight, base in zip(self.parameters(), self.bases, strict=True):
            torch.add(base, step, out=weight)

    def is_at(self, step: int) -> bool:
        return all(torch.equal(weight, base + step) for weight, base in zip(self.parameters(), self.bases, strict=True))


class StagewiseLoop:
    def __init__(self, folder: Path, stage: Stage, background: bool, report: Callable[[int], None]) -> None:
        self._steps: list[int] = []
        self._checkpointer = Checkpointer(
            folder, model=stage, keep=KEEP, background=background, on_saved=lambda *_: report(self._steps.pop(0))
        )

    def resume(self) -> int:
        found = self._checkpointer.resume()
        return found.extra["step"] if found else 0

    def save(self, slot: int, step: int) -> None:
        self._steps.append(step)
        self._checkpointer.save(slot, extra={"step": step})


class StockLoop:
    """Stock DCP, used with care: a folder counts only with ``.metadata``, and old ones go only after a save."""

    def __init__(self, folder: Path, stage: Stage, background: bool, report: Callable[[int], None]) -> None:
        self._folder, self._stage, self._background, self._report = folder, stage, background, report
        self._group = dist.new_group()
        self._pending: int | None = None

    def resume(self) -> int:
        state = {**self._stage.state_dict(), "step": 0}
        if finished := self._finished():
            dcp.load(state, checkpoint_id=finished[-1])
        return state["step"]

    def save(self, slot: int, step: int) -> None:
        state, path = {**self._stage.state_dict(), "step": step}, self._folder / f"step-{slot}"
        if not self._background:
            dcp.save(state, checkpoint_id=path, process_group=self._group)
            self._saved(step)
            return
        if self._pending:
            self._future.result()
            self._saved(self._pending)
        self._future, self._pending = dcp.async_save(state, checkpoint_id=path, process_group=self._group), step

    def _saved(self, step: int) -> None:
        self._report(step)
        for old in self._finished()[:-KEEP] if dist.get_rank() == 0 else ():
            shutil.rmtree(old)

    def _finished(self) -> list[Path]:
        return sorted((path.parent for path in self._folder.glob("*/.metadata")), key=lambda p: int(p.name[5:]))


LOOPS = {"stagewise": StagewiseLoop, "dcp": StockLoop}


def run_rank(rank: int, options: argparse.Namespace, work: Path, background: bool, pipe: int) -> None:
    """Resume, say what was found, then save until killed."""

    def say(event: str, value: object) -> None:
        os.write(pipe, f"{json.dumps([event, value])}\n".encode())

    os.dup2(os.open(work / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    store, timeout = f"file://{work}/rendezvous", timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=options.ranks, timeout=timeout)
    stage = Stage(rank, options.megabytes)
    try:
        loop = LOOPS[options.saver](work / "run", stage, background, lambda step: say("saved", step))
        step = loop.resume()
    except (Exception, dcp.CheckpointException):
        say("resumed", "unloadable")
        raise
    say("resumed", step if step == 0 or stage.is_at(step) else "wrong")
    dist.barrier()
    while True:
        step += 1
        stage.go_to(step)
        loop.save(step if options.target == "new" else 0, step)


def launch_and_kill(options: argparse.Namespace, work: Path, chance: random.Random) -> tuple[list[int | str], set[int]]:
    """What each rank resumed, and the steps that any rank reported as saved before the kill."""
    background, delay = chance.random() < 0.5, chance.uniform(0, options.window)
    victim, grace, saves_first = chance.randrange(options.ranks), chance.choice([0, 0.1]), chance.choice([0, 1])
    (work / "rendezvous").unlink(missing_ok=True)
    reading, writing = os.pipe()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(n, options, work, background, writing)) for n in range(options.ranks)]
    with open(reading) as pipe:
        try:
            for process in ranks:
                process.start()
            os.close(writing)
            lines = [pipe.readline() for _ in ranks]
            if not all(lines):
                raise SystemExit(f"a rank ended before it could resume:\n{(work / 'log').read_text()[-2000:]}")
            # Counted in saves and not by the clock alone, so that a slow machine gets past its first save too.
            later = [pipe.readline() for _ in range(saves_first * options.ranks * all(map(_is_step, lines)))]
            time.sleep(delay)
            ranks[victim].kill()
            time.sleep(grace)  # A launcher takes a moment to notice, and meanwhile the others react.
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        return [json.loads(line)[1] for line in lines], {json.loads(line)[1] for line in (*later, *pipe) if line}


def _is_step(line: str) -> bool:
    return isinstance(json.loads(line)[1], int)


def judge(resumed: list[int | str], promised: int) -> str:
    for failure in ("unloadable", "wrong"):
        if failure in resumed:
            return failure
    if len(set(resumed)) > 1:
        return "wrong"
    return "lost" if int(resumed[0]) < promised else "intact"


def soak(options: argparse.Namespace) -> Counter[str]:
    """Each launch is the check of the kill before it. After a failure the run begins again in an empty folder."""
    counts: Counter[str] = Counter()
    promised = None
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        while counts["kills"] < options.kills:
            chance = random.Random(f"{options.seed} {counts['kills'] + (promised is not None)}")
            resumed, saved = launch_and_kill(options, Path(name), chance)
            verdict = judge(resumed, promised or 0)
            if promised is not None:
                counts.update(["kills", verdict])
            elif verdict != "intact":
                raise SystemExit(f"a launch in an empty folder failed:\n{Path(name, 'log').read_text()[-2000:]}")
            if verdict != "intact":
                shutil.rmtree(Path(name, "run"))
                promised = None
            elif counts["kills"] < options.kills:
                counts["saves"] += len(saved)
                promised = max([int(resumed[0]), *saved])
    return counts


def warm_up() -> None:
    """Do the imports that a first save and load bring, once and before forking, or the kills would fall on those."""
    stage = Stage(0, 1)
    with tempfile.TemporaryDirectory() as folder:
        with Checkpointer(folder, model=stage) as checkpointer:
            checkpointer.save(1)
            checkpointer.resume()
        dcp.save(stage.state_dict(), checkpoint_id=f"{folder}/stock")
        dcp.load(stage.state_dict(), checkpoint_id=f"{folder}/stock")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200, help="for each saver and target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--megabytes", type=int, default=4, help="of state on each rank")
    parser.add_argument("--window", type=float, default=0.3, help="the longest random delay of a kill, in seconds")
    parser.add_argument("--savers", nargs="+", choices=LOOPS, default=list(LOOPS))
    parser.add_argument("--targets", nargs="+", choices=["new", "same"], default=["new", "same"], help="of each save")
    parser.add_argument("--folder", help="where to work; by default, the temporary folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each row")
    options = parser.parse_args()
    torch.set_num_threads(1)  # Forking is safe only while there is no thread pool.
    warnings.simplefilter("ignore")
    warm_up()
    failed = False
    if not options.json:
        print(f"{'saver':10}{'target':7}" + "".join(f"{column:>11}" for column in COLUMNS))
    for target, saver in itertools.product(options.targets, options.savers):
        counts = soak(argparse.Namespace(**vars(options), target=target, saver=saver))
        row = {"saver": saver, "target": target} | {column: counts[column] for column in COLUMNS}
        text = f"{saver:10}{target:7}" + "".join(f"{counts[column]:11}" for column in COLUMNS)
        print(json.dumps(row) if options.json else text, flush=True)
        failed |= saver == "stagewise" and any(counts[failure] for failure in FAILURES)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
