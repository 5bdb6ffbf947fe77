"""Takes one run through the time limit's signal, a killed rank, a requeue and a cancel, under a real Slurm.

The run saves only when it is told to stop, and must end with the same bits as one that was never interrupted.
It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.nightly.slurm.cluster import NODES, PROGRAMS, Cluster, wait_until

ROOT = Path(__file__).parents[3]
FLAGS = (
    *("--experimental.custom_import", "scripts.nightly.slurm.slow_job", "--model.flavor", "small"),
    *("--training.seq_len", "16", "--checkpoint.interval", "10000", "--metrics.no-enable_tensorboard"),
)
VARIABLES = {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
STEP = r"step:? +(\d+) .*loss"
FINAL_STATES = ("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY")


class Job:
    """One submission of ``scripts/train.slurm``. Its log is read from start to end."""

    def __init__(self, cluster: Cluster, folder: Path, steps: int = 5000) -> None:
        self._cluster, self._position = cluster, 0
        options = ("--parsable", f"--nodes={len(NODES)}", "--time=60", f"--output={folder}/job-%j.log")
        flags = (*FLAGS, "--job.dump_folder", folder / "run", "--training.steps", steps)
        self.id = cluster.run("sbatch", *options, "scripts/train.slurm", *flags, variables=VARIABLES)
        self._log = folder / f"job-{self.id}.log"

    def next_step_in_log(self, pattern: str) -> int:
        """Wait for the next line that matches, and return the step that it names."""
        expression = re.compile(rf"\[rank0\] \S+ {pattern}")

        def has_appeared() -> bool:
            state = self.field("JobState")
            if expression.search(self.log(), self._position):
                return True
            require(state not in FINAL_STATES, f"job {self.id} ended as {state} without saying {pattern!r}")
            return False

        wait_until(has_appeared, f"job {self.id} to say {pattern!r}")
        found = expression.search(self.log(), self._position)
        self._position = found.end()
        return int(found[1])

    def require_resumed(self, step: int) -> None:
        resumed = self.next_step_in_log(r"Resumed step (\d+) ")
        require(resumed == step, f"job {self.id} resumed step {resumed}, not step {step}")
        self.next_step_in_log(STEP)

    def stopped_step(self) -> int:
        return self.next_step_in_log(r"Stopped after step (\d+), as a signal asked")

    def require_end(self, state: str) -> None:
        wait_until(lambda: self.field("JobState") in FINAL_STATES, f"job {self.id} to end")
        ended = self.field("JobState")
        require(ended == state, f"job {self.id} ended as {ended}, not as {state}")
        require("Traceback" not in self.log(), f"job {self.id} printed a traceback")

    def field(self, name: str) -> str:
        return re.findall(rf"\b{name}=(\S+)", self._cluster.run("scontrol", "show", "job", self.id))[0]

    def log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise AssertionError(failure)


def reach_time_limit(cluster: Cluster, folder: Path) -> int:
    job = Job(cluster, folder)
    job.next_step_in_log(STEP)
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")  # The script's ten minutes begin now.
    step = job.stopped_step()
    job.require_end("COMPLETED")
    print(f"| The time limit's signal | Step {step} is saved, and the job ends as COMPLETED |")
    return step


def kill_a_rank(job: Job, folder: Path, saved: int) -> None:
    started = time.monotonic()
    (folder / "run" / "crash").touch()
    job.require_resumed(saved)
    require(job.field("Restarts") == "0", "the job lost its allocation")
    print(f"| A killed rank | The job trains again after {time.monotonic() - started:.0f} s, in its allocation |")


def requeue(cluster: Cluster, job: Job) -> None:
    cluster.run("scontrol", "requeue", job.id)
    step = job.stopped_step()
    job.require_resumed(step)
    require(job.field("Restarts") == "1", "the job was not requeued")
    print(f"| A requeue | Step {step} is saved and resumed, and the log is kept |")


def cancel(cluster: Cluster, job: Job) -> int:
    cluster.run("scancel", job.id)
    step = job.stopped_step()
    job.require_end("CANCELLED")
    print(f"| A cancel | Step {step} is saved |")
    return step


def finish(cluster: Cluster, folder: Path, saved: int) -> int:
    job = Job(cluster, folder, steps=saved + 2)
    job.require_resumed(saved)
    job.require_end("COMPLETED")
    return saved + 2


def compare_with_unbroken_run(folder: Path, steps: int) -> None:
    from tests.integration.training.jobs import assert_identical, read_checkpoint, trained_tensors

    command = [ROOT / "run_llama_train.sh", *FLAGS, "--job.dump_folder", folder / "unbroken", "--training.steps", steps]
    with (folder / "unbroken.log").open("w") as log:
        subprocess.run(list(map(str, command)), env=os.environ | VARIABLES, stdout=log, stderr=log, check=True)
    actual = trained_tensors(read_checkpoint(folder / "run" / "checkpoint" / f"step-{steps}"))
    expected = trained_tensors(read_checkpoint(folder / "unbroken" / "checkpoint" / f"step-{steps}"))
    assert_identical(actual, expected)
    print(f"| The end | All {len(expected)} tensors of step {steps} equal the unbroken run's, bit for bit |")


def run_cases(folder: Path) -> None:
    with Cluster(folder).running() as cluster:
        print(f"{cluster.run('sinfo', '--version')}, {len(NODES)} nodes\n\n| Event | Outcome |\n|---|---|")
        saved = reach_time_limit(cluster, folder)
        job = Job(cluster, folder)
        job.require_resumed(saved)
        kill_a_rank(job, folder, saved)
        requeue(cluster, job)
        steps = finish(cluster, folder, cancel(cluster, job))
    compare_with_unbroken_run(folder, steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        parser.error(f"cannot find {', '.join(missing)}. Install slurmctld, slurmd, slurm-client, munge and iproute2.")
    if os.geteuid():
        parser.error("only root can create the nodes' namespaces. Run it with sudo.")
    os.chdir(ROOT)  # The script is submitted from the checkout.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        try:
            run_cases(Path(folder))
        except BaseException:
            for log in sorted(Path(folder).glob("*.log")):
                last_lines = log.read_text(errors="replace").splitlines()[-40:]
                print(f"\n{log.name}:", *last_lines, sep="\n", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
