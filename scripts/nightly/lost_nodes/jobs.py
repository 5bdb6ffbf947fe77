"""One job on several hosts: starting its launchers, reading their logs, and comparing it with an unbroken run."""

import contextlib
import json
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

from scripts.nightly.hosts import Host, Network, enter
from tests.integration.training import jobs as outputs
from tests.integration.training.scenarios import TENSOR_TOLERANCE

T = TypeVar("T")

ROOT = Path(__file__).parents[3]
PROBE = "--experimental.custom_import scripts.nightly.lost_nodes.probe"
NARROW = "--model.flavor narrow --training.seq_len 32"
SNAPSHOT_STEPS = 2
PATIENCE_SECONDS = 60

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torchtitan.stagewise.launch", "scripts.nightly.lost_nodes.jobs"])


class Failure(Exception):
    """The job did not do what it must."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Failure(message)


class Launcher:
    """A command on a host, with its log. With no `command`, it is the trainer's launcher, from a warm fork server."""

    def __init__(
        self, host: Host, folder: Path, flags: str, variables: dict[str, str], command: list[str] | None
    ) -> None:
        self.host, self.lines = host, list[tuple[float, str]]()
        reading, writing = _FORKS.Pipe(duplex=False)
        if command:
            options = {"cwd": folder, "stdout": writing.fileno(), "stderr": subprocess.STDOUT}
            with contextlib.chdir(folder):
                line = host.command(*command, *shlex.split(flags))
            process = subprocess.Popen(line, env=os.environ | variables, start_new_session=True, **options)
            self.pid, self.status = process.pid, process.poll
        else:
            fork = _FORKS.Process(target=_launch, args=(host.pid, folder, flags, variables, writing))
            fork.start()
            self.pid, self.status = fork.pid, lambda: fork.exitcode
        writing.close()
        log = os.fdopen(os.dup(reading.fileno()), errors="replace")
        threading.Thread(target=self._read, args=(log, folder / f"{host.name}.log"), daemon=True).start()

    def said(self, pattern: str, since: float = 0.0) -> float | None:
        """When the log first matched."""
        return next((when for when, line in self.lines if when >= since and re.search(pattern, line)), None)

    def _read(self, log: IO[str], path: Path) -> None:
        with log, path.open("a", buffering=1) as copy:
            for line in log:
                self.lines.append((time.time(), line))
                copy.write(f"{time.time() % 1000:7.2f} {line}")


def _launch(host_pid: int, folder: Path, flags: str, variables: dict[str, str], log: Connection) -> None:
    from torchtitan.stagewise import launch

    enter(host_pid)
    os.chdir(folder)
    os.setsid()
    os.environ.update(variables)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log.fileno(), stream.fileno())
        stream.reconfigure(write_through=True)
    sys.argv[1:] = shlex.split(flags)
    launch.run()


class Job:
    """It has no last step of its own, so that no event comes too late. Its first host hosts the rendezvous.

    Args:
        training: The flags that decide what is trained, which the unbroken run gets too.
        timeout: `comm.train_timeout_seconds`.
        command: What each host runs, by default the trainer's launcher from a warm fork server.
    """

    def __init__(
        self,
        network: Network,
        folder: Path,
        nodes: str,
        training: str,
        flags: str = "",
        timeout: int = 8,
        command: list[str] | None = None,
        **variables: object,
    ) -> None:
        self.network, self.folder, self.timeout, self.command = network, folder, timeout, command
        self.training = f"{PROBE} {training} --checkpoint.interval 0 --metrics.no-enable_tensorboard"
        self.flags = (
            f"{self.training} --training.steps 100000 --comm.train_timeout_seconds {timeout} "
            f"--checkpoint.local_folder {network.local_disk} --checkpoint.local_interval {SNAPSHOT_STEPS} {flags}"
        )
        self._common = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
        settings = {
            "PYTHON": sys.executable,
            "NGPU": 1,
            "PET_NNODES": nodes,
            "PET_RDZV_BACKEND": "c10d",
            "PET_RDZV_ID": "job",
        }
        self.variables = self._common | {name: str(value) for name, value in (settings | variables).items()}
        self.launchers: list[Launcher] = []
        self.first_host: Host | None = None
        folder.mkdir()

    def start(self, host: Host | None = None) -> Launcher:
        """Start the launcher, by default on a new host with an empty disk."""
        host = host or self.network.add_host(f"node-{len(self.network.hosts)}")
        self.first_host = self.first_host or host
        variables = self.variables | {"PET_RDZV_ENDPOINT": f"{self.first_host.name}:29500"}
        self.launchers.append(Launcher(host, self.folder, self.flags, variables, self.command))
        return self.launchers[-1]

    def records(self, kind: str, folder: Path | None = None) -> list[dict[str, Any]]:
        """What the ranks' probe has written."""
        path = (folder or self.folder) / "records.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [record for record in map(json.loads, lines) if record["kind"] == kind]

    def steps(self) -> list[dict[str, Any]]:
        """Rank 0's record of each step that it has finished."""
        return [record for record in self.records("step") if record["rank"] == 0]

    def wait_for(self, what: str, look: Callable[[], T | None], needs_first_node: bool = True) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := look()):
            require(time.monotonic() < deadline, f"the job hung: no {what} within {PATIENCE_SECONDS} s")
            first = [launcher for launcher in self.launchers if launcher.host is self.first_host][-1]
            require(
                not needs_first_node or first.status() is None, f"the job ended with {first.status()} before {what}"
            )
            time.sleep(0.1)
        return found

    def wait_for_steps(self, ranks: int, count: int = 1, since: float = 0.0) -> dict[str, Any]:
        """Wait until ranks that were started after `since` have taken `count` steps. Returns the first of those."""

        def look() -> dict[str, Any] | None:
            starts = [record for record in self.records("started") if record["rank"] == 0]
            if not starts or starts[-1]["time"] < since or starts[-1]["ranks"] != ranks:
                return None
            steps = [step for step in self.steps() if step["time"] > starts[-1]["time"]]
            return steps[0] if len(steps) >= count else None

        return self.wait_for(f"{count} steps on {ranks} ranks", look)

    def steps_lost_before(self, step: dict[str, Any]) -> int:
        """How many steps had to be done again, with `step` as the first."""
        earlier = [other["step"] for other in self.steps() if other["time"] < step["time"]]
        return max(earlier, default=0) - step["step"] + 1

    def exit_status(self, launcher: Launcher) -> int:
        self.wait_for(f"end on {launcher.host.name}", lambda: launcher.status() is not None, needs_first_node=False)
        return launcher.status()

    def finish(self) -> float:
        """Have the job save and end, and compare it with an unbroken run. Returns the largest error of a tensor."""
        running = [launcher for launcher in self.launchers if launcher.status() is None]
        os.kill(next(each.pid for each in running if each.host is self.first_host), signal.SIGTERM)
        for launcher in running:
            require(self.exit_status(launcher) == 0, f"{launcher.host.name} ended with {launcher.status()}")
        return self.compare()

    def compare(self) -> float:
        """The unbroken run has the configured layout, on one host."""
        last, unbroken = self.steps()[-1]["step"], self.folder / "unbroken"
        unbroken.mkdir()
        ranks = int(self.variables["NGPU"]) * int(self.variables["PET_NNODES"].rpartition(":")[2])
        flags, variables = f"{self.training} --training.steps {last}", self._common | {"NGPU": str(ranks)}
        reference = Launcher(self.first_host, unbroken, flags, variables, None)
        deadline = time.monotonic() + PATIENCE_SECONDS + last
        while reference.status() is None and time.monotonic() < deadline:
            time.sleep(0.1)
        require(reference.status() == 0, "the unbroken run failed")
        require(self._samples(self.folder) == self._samples(unbroken), "the samples are not the unbroken run's")
        states = [outputs.read_checkpoint(outputs.step_folder(run, last)) for run in (self.folder, unbroken)]
        error = outputs.largest_difference(*states)
        require(error < TENSOR_TOLERANCE, f"a tensor of step {last} is off by {error:.1e}")
        return error

    def _samples(self, folder: Path) -> dict[int, Counter[str]]:
        """Of each step, as the last ranks that took it read them."""
        replicas: dict[int, dict[int, list[str]]] = defaultdict(dict)
        for record in sorted(self.records("started", folder) + self.records("step", folder), key=lambda r: r["time"]):
            if record["kind"] == "started" and record["rank"] == 0:
                current_round, taken = record["round"], set[int]()
            elif record["kind"] == "step" and record["round"] == current_round:
                if record["step"] not in taken:
                    taken.add(record["step"])
                    replicas[record["step"]] = {}
                replicas[record["step"]][record["replica"]] = record["samples"]
        return {step: sum(map(Counter, shares.values()), Counter()) for step, shares in replicas.items()}


@contextlib.contextmanager
def job_on_hosts(folder: Path, *arguments: Any, **options: Any) -> Iterator[Job]:
    """The arguments are those of `Job`. The hosts' logs stay in `folder`."""
    with Network(folder / "hosts") as network:
        yield Job(network, folder / "job", *arguments, **options)


def power_off(host: Host) -> None:
    """Unlike a process that is killed, a host without power closes no connection."""
    host.cut_link()
    host.signal_all(signal.SIGKILL)
