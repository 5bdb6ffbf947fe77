"""A scheduler signals every process of a job, a data loader's workers too."""

import multiprocessing
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from stagewise import ConfigError, SaveSchedule
from tests.unit.reliability.runs import Run

METHODS = ["fork", *(pytest.param(method, marks=pytest.mark.nightly) for method in ("spawn", "forkserver"))]


def signal_own_group(number):
    """From another process, as a scheduler does it."""
    if not (sender := os.fork()):
        os.killpg(0, number)
        os._exit(0)
    os.waitpid(sender, 0)


def lead_a_group_that_may_have_workers():
    os.setpgid(0, 0)
    multiprocessing.current_process().daemon = False


def train(folder, number, when, method="fork"):
    """The loop of the manual. Returns the step that it stopped at, and how its workers ended."""
    lead_a_group_that_may_have_workers()
    run, loader = Run(), DataLoader(torch.arange(1000), num_workers=2, multiprocessing_context=method)
    batches = iter(loader) if when == "in a step, with earlier workers" else None
    with SaveSchedule() as schedule, run.checkpointer(folder, background=True) as checkpointer:
        batches = batches or iter(loader)
        workers = multiprocessing.active_children()
        for step, _ in enumerate(batches, 1):
            if step == 3 and when != "between steps":
                signal_own_group(number)
                time.sleep(0.3)
            decision = schedule.decide(step)
            if decision.save:
                run.save(checkpointer, step)
            if decision.stop:
                break
            if step == 2 and when == "between steps":
                signal_own_group(number)
                time.sleep(0.3)
                for _ in range(8):  # More batches than were fetched ahead, as under gradient accumulation.
                    next(batches)
    del batches
    return step, [worker.exitcode for worker in workers]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("when", ["in a step", "between steps", "in a step, with earlier workers"])
def test_a_signal_to_the_whole_process_group_leads_to_a_save(job, tmp_path, number, when):
    ended = -number if "earlier" in when else 0
    assert job(1).run(train, tmp_path, number, when) == [(3, [ended] * 2)]
    assert Run().resume(tmp_path) == (3, 3)


@pytest.mark.parametrize(
    ("method", "number"),
    [("spawn", signal.SIGTERM), pytest.param("forkserver", signal.SIGUSR1, marks=pytest.mark.nightly)],
)
def test_so_it_does_with_workers_that_are_new_interpreters(job, tmp_path, method, number):
    assert job(1).run(train, tmp_path, number, "between steps", method) == [(3, [0, 0])]
    assert Run().resume(tmp_path) == (3, 3)


def announce_and_sleep(running):
    running.set()
    time.sleep(60)


def new_worker(method):
    context = multiprocessing.get_context(method)
    running = context.Event()
    worker = context.Process(target=announce_and_sleep, args=(running,))
    worker.start()
    worker.running = running
    return worker


def start_a_worker(method):
    """The signal comes at once, when a spawned interpreter has not yet run a line."""
    lead_a_group_that_may_have_workers()
    with SaveSchedule():
        worker = new_worker(method)
        signal_own_group(signal.SIGTERM)
        assert worker.running.wait(60)
        worker.join(0.3)
    assert worker.is_alive()
    return worker


def terminate_workers(method):
    workers = start_a_worker(method), new_worker(method)
    for worker in workers:
        worker.terminate()
        worker.join(30)
    return [worker.exitcode for worker in workers]


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_that_outlived_the_signal_still_obeys_its_parent_as_does_a_later_one(job, method):
    assert job(1).run(terminate_workers, method) == [[-signal.SIGTERM] * 2]


def leave_a_worker(method):
    return start_a_worker(method).pid


@pytest.mark.parametrize("method", METHODS)
def test_and_does_not_outlive_its_parent(job, method):
    pool = job(1)
    worker = psutil.Process(*pool.run(leave_a_worker, method))
    pool.processes[0].kill()
    with pytest.raises(psutil.NoSuchProcess):
        for _ in range(300):
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.ZombieProcess(worker.pid)
            time.sleep(0.1)


def test_a_schedule_that_could_catch_no_signal_is_refused():
    with ThreadPoolExecutor() as thread:
        with pytest.raises(ConfigError, match=r"stop_signals=\(\)"):
            thread.submit(SaveSchedule).result()
        thread.submit(SaveSchedule, stop_signals=()).result().close()
