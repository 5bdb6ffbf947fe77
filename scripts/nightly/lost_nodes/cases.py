"""Runs each way to lose or gain a node on separate hosts, and checks the job against an unbroken run. It needs root.

python -m scripts.nightly.lost_nodes.cases [CASE ...]
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from scripts.nightly.hosts import Host
from scripts.nightly.lost_nodes.jobs import (
    NARROW,
    ROOT,
    SNAPSHOT_STEPS,
    Failure,
    Job,
    Launcher,
    job_on_hosts,
    power_off,
    require,
)
from tests.integration.elastic.test_example import EXAMPLE, error_against_the_unsplit_model
from tests.integration.training.scenarios import TENSOR_TOLERANCE

FOUR_STAGES = f"{NARROW} --parallelism.pipeline_parallel_degree 4"
TWO_STAGES = NARROW
FROM_SNAPSHOTS = "comes from the nodes' snapshots"
CASES: dict[str, Callable[[Path], str]] = {}


def case(function: Callable[[Path], str]) -> None:
    CASES[function.__name__] = function


def start_nodes(job: Job, nodes: int, ranks: int | None = None) -> list[Launcher]:
    launchers = [job.start() for _ in range(nodes)]
    job.wait_for_steps(ranks or nodes, 2 * SNAPSHOT_STEPS + 1)
    return launchers


def goes_on(job: Job, ranks: int, since: float, most_lost: int = 2 * SNAPSHOT_STEPS) -> int:
    """Wait until the job trains on so many ranks, from its snapshots. Returns the steps that it lost."""
    lost = job.steps_lost_before(job.wait_for_steps(ranks, SNAPSHOT_STEPS + 1, since))
    require(0 <= lost <= most_lost, f"{lost} steps were lost")
    require(any(launcher.said(FROM_SNAPSHOTS, since) for launcher in job.launchers), "no snapshot was resumed")
    return lost


def named_in_time(job: Job, launcher: Launcher, pattern: str, since: float) -> float:
    seconds = job.wait_for(f"message {pattern!r}", lambda: launcher.said(pattern, since), False) - since
    require(seconds <= job.timeout, f"{pattern!r} took {seconds:.1f} s, with a timeout of {job.timeout} s")
    return seconds


def loses_a_node_and_gets_one(job: Job, lose: Callable[[Host], None], ranks_left: int, choice: str) -> str:
    first, _, third, _ = start_nodes(job, 4)
    since = time.time()
    lose(third.host)
    lost = goes_on(job, ranks_left, since)
    require(first.said(choice), "it did not say what it chose")
    since = time.time()
    job.start()
    goes_on(job, 4, since, most_lost=0)
    return f"lost {lost} steps, then none; tensors within {job.finish():.1e}"


def kill(host: Host) -> None:
    host.signal_all(signal.SIGKILL)


@case
def four_stages_go_on_as_three_and_finish_as_four(folder: Path) -> str:
    """With the shipped script, the default model, and no restarts to spend."""
    script, training = [str(ROOT / "run_llama_train.sh")], "--parallelism.pipeline_parallel_degree 4"
    with job_on_hosts(folder, "3:4", training, timeout=20, command=script) as job:
        return loses_a_node_and_gets_one(job, power_off, 3, "as PP=3, in place of PP=4. The global batch stays 8")


@case
def a_replacement_takes_the_place_of_a_killed_node(folder: Path) -> str:
    with job_on_hosts(folder, "2", TWO_STAGES, PET_MAX_RESTARTS=3) as job:
        first, second = start_nodes(job, 2)
        since = time.time()
        kill(second.host)
        job.wait_for("wait for a replacement", lambda: first.said("Waiting up to 1800 s for 2 nodes", since))
        job.start()
        return f"lost {goes_on(job, 2, since)} steps; tensors within {job.finish():.1e}"


@case
def a_node_joins_a_healthy_job_and_leaves_on_a_stop_signal(folder: Path) -> str:
    with job_on_hosts(folder, "1:2", TWO_STAGES, NGPU=2, PET_RDZV_CONF="last_call_timeout=1") as job:
        start_nodes(job, 1, ranks=2)
        since, second = time.time(), job.start()
        goes_on(job, 4, since, most_lost=0)
        since = time.time()
        os.kill(second.pid, signal.SIGTERM)
        require(job.exit_status(second) == 0, "the node that was told to stop failed")
        require(job.steps_lost_before(job.wait_for_steps(2, 2, since)) == 0, "steps were lost")
        return f"lost no step; tensors within {job.finish():.1e}"


@case
def fewer_replicas_leave_a_spare_node_that_hands_its_snapshots_over(folder: Path) -> str:
    with job_on_hosts(folder, "2:4", TWO_STAGES) as job:
        return loses_a_node_and_gets_one(job, kill, 2, "as PP=2, in place of PP=2 x DP=2.* Spare: node-3")


@case
def a_second_node_dies_while_the_job_starts_again(folder: Path) -> str:
    with job_on_hosts(folder, "2:4", FOUR_STAGES) as job:
        first, second, _, fourth = start_nodes(job, 4)
        since = time.time()
        kill(second.host)
        job.wait_for("start on three nodes", lambda: first.said("Running on 3 of 4 nodes", since))
        power_off(fourth.host)
        return f"lost {goes_on(job, 2, since)} steps; tensors within {job.finish():.1e}"


@case
def a_job_that_does_not_fit_ends_with_the_reason_and_its_state(folder: Path) -> str:
    with job_on_hosts(
        folder, "3:4", f"{NARROW} --parallelism.pipeline_parallel_degree 1 --training.local_batch_size 1"
    ) as job:
        launchers = start_nodes(job, 4)
        kill(launchers.pop(2).host)
        for launcher in launchers:
            require(job.exit_status(launcher) == 1, f"{launcher.host.name} ended with {launcher.status()}")
            require(launcher.said("global batch of 4 is no multiple of 3"), f"{launcher.host.name} gave no reason")
        since = time.time()
        for host in [*(launcher.host for launcher in launchers), None]:
            job.start(host)
        return f"a relaunch lost {goes_on(job, 4, since)} steps; tensors within {job.finish():.1e}"


@case
def a_frozen_or_stuck_rank_is_named_under_pp_and_fsdp(folder: Path) -> str:
    with job_on_hosts(folder, "2", TWO_STAGES, NGPU=2, PET_MAX_RESTARTS=3) as job:
        first, second = start_nodes(job, 2, ranks=4)
        seconds = []
        for launcher, witness, name in ((second, first, "rank 3 on node-1"), (first, second, "rank 0 on node-0")):
            since = time.time()
            ranks = sorted(rank.pid for rank in psutil.Process(launcher.pid).children())
            os.kill(ranks[launcher is second], signal.SIGSTOP)
            seconds.append(named_in_time(job, witness, f"no sign of life from {name}", since))
            goes_on(job, 4, since)
        since = time.time()
        (job.folder / "delay-data-2").write_text("1000")
        seconds.append(named_in_time(job, first, "no progress on rank 2 on node-1.*probe.delay", since))
        goes_on(job, 4, since)
        times = ", ".join(f"{each:.1f}" for each in seconds)
        return f"named after {times} s, with a timeout of {job.timeout} s; tensors within {job.finish():.1e}"


@case
def a_frozen_node_comes_back_and_a_cut_off_one_ends(folder: Path) -> str:
    with job_on_hosts(folder, "3:4", FOUR_STAGES) as job:
        first, second, _, fourth = start_nodes(job, 4)
        since = time.time()
        second.host.signal_all(signal.SIGSTOP)
        frozen = named_in_time(job, first, "no sign of life from rank 1 on node-1|Lost node-1", since)
        goes_on(job, 3, since)
        since = time.time()
        second.host.signal_all(signal.SIGCONT)
        goes_on(job, 4, since, most_lost=0)
        since = time.time()
        fourth.host.cut_link()
        cut = named_in_time(job, first, "no sign of life from rank 3 on node-3|Lost node-3", since)
        require(job.exit_status(fourth) == 1 and not fourth.host.processes(), "the node that was cut off runs on")
        goes_on(job, 3, since)
        return f"named after {frozen:.1f} and {cut:.1f} s of {job.timeout}; tensors within {job.finish():.1e}"


@case
def a_slow_save_and_a_long_validation_are_no_freeze(folder: Path) -> str:
    flags = "--checkpoint.interval 5 --validation.enable --validation.freq 3 --validation.steps 1"
    with job_on_hosts(folder, "2", TWO_STAGES, flags, timeout=5) as job:
        start_nodes(job, 2)
        for where, ranks in (("save", [1]), ("validation", [0, 1])):
            for rank in ranks:
                (job.folder / f"delay-{where}-{rank}").write_text(str(2 * job.timeout))
            job.wait_for(f"end of the slow {where}", lambda where=where: job.records(f"delayed {where}"))
            job.wait_for_steps(2, len(job.steps()) + 3)
        return f"each took {2 * job.timeout} s, with a timeout of {job.timeout} s; tensors within {job.finish():.1e}"


@case
def the_others_end_without_the_first_node_and_a_relaunch_goes_on(folder: Path) -> str:
    with job_on_hosts(folder, "2:3", f"{NARROW} --parallelism.pipeline_parallel_degree 3", PET_MAX_RESTARTS=3) as job:
        first, *others = start_nodes(job, 3)
        since = time.time()
        power_off(first.host)
        for launcher in others:
            named_in_time(job, launcher, "lost the first node", since)
            require(job.exit_status(launcher) == 1 and not launcher.host.processes(), "a node runs on")
        seconds, since = time.time() - since, time.time()
        job.first_host = others[0].host
        for host in [*(launcher.host for launcher in others), None]:
            job.start(host)
        lost = goes_on(job, 3, since)
        return f"ended after {seconds:.1f} s; a relaunch lost {lost} steps; tensors within {job.finish():.1e}"


@case
def the_example_loop_does_the_same_under_plain_torchrun(folder: Path) -> str:
    """torchrun's own rendezvous takes 15 s to give a node up. The oracle is the unsplit model."""
    steps, torchrun = 120, [sys.executable, "-m", "torch.distributed.run", "--max-restarts", "100"]
    variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1, "PET_RDZV_CONF": "last_call_timeout=10"}
    with job_on_hosts(folder, "3:4", "", command=torchrun, **variables) as job:
        job.flags = f"{EXAMPLE} --steps {steps} --timeout {job.timeout} --local-folder {job.network.local_disk}"
        first, second, third, fourth = (job.start() for _ in range(4))
        job.wait_for("step 5 on four stages", lambda: first.said("4 stages") and first.said("step 5:"))
        since = time.time()
        power_off(third.host)
        named_in_time(job, first, "no sign of life from rank 2 on node-2", since)
        resumed = job.wait_for("three stages", lambda: first.said("3 stages x 1 replicas, from step [1-9]", since))
        job.wait_for("a step on three stages", lambda: first.said("loss", resumed))
        since, fifth = time.time(), job.start()
        job.wait_for("four stages again", lambda: first.said("4 stages x 1 replicas, from step [1-9]", since))
        for quarter in range(1, 5):
            job.wait_for("progress", lambda step=quarter * steps // 4: first.said(f"step {step}:"), False)
        require(all(job.exit_status(each) == 0 for each in (first, second, fourth, fifth)), "a node failed")
        error = error_against_the_unsplit_model(job.folder, steps)
        require(error < TENSOR_TOLERANCE, f"a tensor is off by {error:.1e}")
        return f"tensors within {error:.1e} of the unsplit model's"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="A part of a case's name. By default, all run.")
    parser.add_argument("-x", "--exit-first", action="store_true", help="Stop at the first case that fails.")
    arguments = parser.parse_args()
    wanted = arguments.cases or [""]
    names = [name for name in CASES if any(part in name for part in wanted)]
    if not names:
        parser.error(f"there is no such case. Choose from: {', '.join(CASES)}")
    folder, failures = Path(tempfile.mkdtemp(prefix="lost-nodes-")), 0
    for name in names:
        started = time.monotonic()
        try:
            outcome = CASES[name](folder / name)
        except Failure as failure:
            outcome, failures = f"FAILED: {failure}. The logs are in {folder / name}", failures + 1
        print(f"- {name.replace('_', ' ')} ({time.monotonic() - started:.0f} s): {outcome}", flush=True)
        if failures and arguments.exit_first:
            break
    if not failures:
        shutil.rmtree(folder)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
