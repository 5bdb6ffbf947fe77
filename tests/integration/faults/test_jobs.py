"""The life of a job: its claim, its background saves, its signals and its exit."""

import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import fsspec
import psutil
import pytest
import torch
import torch.distributed as dist

from stagewise import ConfigError, FolderInUseError, NonFiniteError, SaveSchedule, StagewiseError, StorageError
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.storage import LocalStore
from tests.integration.faults.jobs import assert_all_raised, before, hold_folder, own_stage, resume, save_steps
from tests.unit.reliability.runs import Run


def test_a_second_job_is_refused_until_the_first_has_died_even_if_its_workers_live_on(job, ranks, tmp_path):
    first = job(2)
    workers = first.run(hold_folder, tmp_path, True)
    try:
        outcomes = ranks(2).outcomes(save_steps, tmp_path, [2])
        assert_all_raised(outcomes, FolderInUseError, f"process {first.processes[0].pid} on")
        for process in first.processes:
            process.kill()
            psutil.Process(process.pid).wait(30)
        assert ranks(2).run(resume, tmp_path) == [(1, 1)] * 2
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)


def train_until_the_save_fails(folder, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run, faulty = own_stage().go_to(1), dist.get_rank() == 1
    if faulty and fault == "write":
        before(LocalStore, "create", fail)
    on_saved = fail if faulty and fault == "callback" else None
    extra = {"lock": threading.Lock()} if faulty and fault == "state" else {}
    with run.checkpointer(folder, background=True, on_saved=on_saved) as checkpointer:
        for step in range(100_000):
            dist.all_reduce(torch.ones(1))
            try:
                if step == 0:
                    checkpointer.save(1 + (faulty and fault == "step"), extra=extra)
                checkpointer.raise_if_failed()
            except StagewiseError as error:
                return step, type(error), str(error)
    return None


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ("write", StorageError, "No space left"),
        ("state", ConfigError, "lock holds"),
        ("step", ConfigError, "the same step"),
        ("callback", StagewiseError, "No space left"),
    ],
)
def test_one_ranks_background_failure_stops_all_at_the_same_step(job, tmp_path, fault, kind, text):
    outcomes = job(3).run(train_until_the_save_fails, tmp_path, fault, timeout=30)
    assert len(set(outcomes)) == 1
    assert issubclass(outcomes[0][1], kind) and text in outcomes[0][2]


def train_on_a_schedule(folder, number, victim):
    run, mine = own_stage(), dist.get_rank() == victim
    every_seconds = 1e-9 if mine and not number else 0
    with SaveSchedule(every_seconds=every_seconds) as schedule, run.checkpointer(folder, background=True) as saver:
        for step in range(1, 6):
            if mine and number and step == 3:
                os.kill(os.getpid(), number)
            decision = schedule.decide(step)
            if decision.save:
                run.save(saver, step)
            if decision.stop:
                break
        return saver.steps()


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_makes_all_save_the_same_step_and_stop(ranks, tmp_path, number, victim):
    assert ranks(3).run(train_on_a_schedule, tmp_path, number, victim) == [[3]] * 3
    assert ranks(3).run(resume, tmp_path) == [(3, 3)] * 3


def test_one_ranks_clock_makes_all_save(ranks, tmp_path):
    assert ranks(3).run(train_on_a_schedule, tmp_path, None, 1) == [[1, 2, 3, 4, 5]] * 3


def terminate_a_forked_worker():
    with SaveSchedule() as schedule:
        ours, theirs = multiprocessing.Pipe()
        if not (worker := os.fork()):
            theirs.send("running")
            time.sleep(5)
            os._exit(0)
        ours.recv()
        os.kill(worker, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]), schedule.decide(1).stop


def test_a_forked_worker_can_still_be_terminated(job):
    assert job(1).run(terminate_a_forked_worker) == [(-signal.SIGTERM, False)]


def save_and_forget(*folders):
    """The main function of a script that ends with its saves under way."""
    # As in a long save, each request looks the host up anew. That takes a thread pool, and those close early at exit.
    connections = {"use_dns_cache": False, "force_close": True, "keepalive_timeout": None}
    fsspec.config.conf["s3"] = {"config_kwargs": {"connector_args": connections}}
    before(commit, "begin", partial(time.sleep, 1))
    for folder in folders:
        run = Run()
        run.save(run.checkpointer(folder, background=True), 1)


def test_exit_waits_for_the_last_save(tmp_path, s3):
    by_name = {name: value.replace("127.0.0.1", "localhost") for name, value in s3.environment.items()}
    script = f"from {__name__} import save_and_forget; save_and_forget({str(tmp_path)!r}, {s3.url!r})"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3], env=os.environ | by_name)
    assert Run().resume(tmp_path) == Run().resume(s3.url) == (1, 1)


def usage_over_background_saves(folder):
    run, process, usage = own_stage(512).go_to(1), psutil.Process(), []
    with run.checkpointer(folder, background=True, keep=2) as checkpointer:
        gc.disable()  # As torchtitan does: no automatic collection, and only the young objects now and then.
        for step in range(1, 201):
            checkpointer.save(step, extra={"state": 1, "note": str(step) * 100_000})
            checkpointer.wait()
            if step % 5 == 0:
                gc.collect(1)
            usage.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
    return usage[100:]  # Resident memory takes about as many saves to settle, a few MB above its start.


@pytest.mark.nightly
def test_memory_is_flat_over_100_background_saves(job, tmp_path):
    allocator_slack = 8 << 20  # Keeping each save's snapshot would take 300 MiB.
    for rank, usage in enumerate(job(2).run(usage_over_background_saves, tmp_path)):
        first, last = ([min(values) for values in zip(*part, strict=True)] for part in (usage[:10], usage[-10:]))
        print(f"rank {rank}: resident bytes, open files and threads went from {first} to {last}")
        assert last[0] - first[0] < allocator_slack
        assert last[1:] == first[1:]
    assert Run(width=512).resume(tmp_path) == (200, 1)


def diverge_on_one_rank(folder):
    run = own_stage()
    with run.checkpointer(folder, keep=1, background=True) as checkpointer:
        run.save(checkpointer, 1)
        checkpointer.require_finite()
        run.model[str(dist.get_rank())].weight.data[0, 0] = float("nan") if dist.get_rank() else 0.0
        with pytest.raises(NonFiniteError, match="infinity in 1"):
            checkpointer.require_finite()
        checkpointer.save(2)


def test_one_ranks_diverged_weights_stop_all_ranks(ranks, tmp_path):
    assert_all_raised(ranks(2).outcomes(diverge_on_one_rank, tmp_path), NonFiniteError, "at step 2")
    assert ranks(2).run(resume, tmp_path) == [(1, 1)] * 2
