"""What is measured. In each round every contender takes a turn, in rotating order; the first round is a warm-up."""

import contextlib
import dataclasses
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import stagewise
from checkpoint_benchmark.contenders import Bare, Ours, Stock
from checkpoint_benchmark.measuring import Results, evict, peak_memory, remove, start_watching_memory
from checkpoint_benchmark.workload import Workload, fully_sharded, two_stages

T = TypeVar("T")
Background = tuple[Callable[[int], object], Callable[[], object], Callable[[], object]]
"""Start a save; wait until the weights may change; wait until it is on disk."""

_STEPS_BESIDE_A_SAVE = 4
"""Enough for any contender's save to end."""


def save_and_load(results: Results, folder: Path, gigabytes: float, rounds: int) -> None:
    work = two_stages(gigabytes)
    contenders = [Ours(), *(Stock(work, threads) for threads in (1, 2, 4)), Bare(work, True), Bare(work, False)]
    for contender in _turns(results, contenders, rounds):
        results.time("save, synced", contender.name, contender.save, folder / "step", work)
        if contender in (contenders[0], contenders[1], contenders[4]):  # The others read in the same ways.
            contender.load(folder / "step", work)
            results.time("load, warm cache", contender.name, contender.load, folder / "step", work)
            evict(folder / "step")
            results.time("load, cold cache", contender.name, contender.load, folder / "step", work)
        remove(folder / "step")


def reshard(results: Results, folder: Path, gigabytes: float, rounds: int) -> None:
    work = two_stages(gigabytes)
    Ours().save(folder / "Ours", work)
    Stock(work, 1).save(folder / "Stock", work)
    del work
    gc.collect()
    work = fully_sharded(gigabytes)
    for contender in _turns(results, [Ours(), Stock(work, 1)], rounds):
        path = folder / type(contender).__name__
        contender.load(path, work)
        results.time("load of PP=2 as FSDP=2, warm cache", contender.name, contender.load, path, work)


def frozen(results: Results, folder: Path, gigabytes: float, rounds: int) -> None:
    work = two_stages(gigabytes, frozen_share=0.9)
    for contender in _turns(results, [Ours(), *(Stock(work, threads) for threads in (1, 2, 4))], rounds):
        contender.save(folder / "step-1", work)
        results.time("second save, 90% frozen", contender.name, contender.save, folder / "step-2", work)
        results.time("later saves, 90% frozen", contender.name, contender.save, folder / "step-3", work)
        for step in (1, 2, 3):
            remove(folder / f"step-{step}")


def background(results: Results, folder: Path, gigabytes: float, rounds: int) -> None:
    """One contender has buffers at a time, so each turn has a save that allocates them and one that is timed.

    What a save adds is the time of the steps beside it and of any wait for its end, less that of as many steps alone.
    """
    work = two_stages(gigabytes)
    contenders = {
        "Stagewise": lambda: _our_saves(folder / "run", work),
        "stock DCP, reused buffers": lambda: _stock_saves(folder / "run", work, threaded=False),
        "stock DCP, reused buffers, staging thread": lambda: _stock_saves(folder / "run", work, threaded=True),
    }
    _train_step(work, lambda: None)
    for name in _turns(results, list(contenders), rounds):
        before = start_watching_memory()
        with contenders[name]() as (start, wait_for_copy, finish):
            start(1)
            wait_for_copy()
            finish()
            remove(folder / "run" / "step-1")
            alone = _steps_alone(work)
            began = time.perf_counter()
            start(2)
            blocked = time.perf_counter() - began + _train_step(work, wait_for_copy)
            slowed = time.perf_counter() - began
            for _ in range(_STEPS_BESIDE_A_SAVE - 1):
                _train_step(work, lambda: None)
            finish()
            beside, extra = time.perf_counter() - began, peak_memory() - before
        results.add("training blocked by a background save", name, blocked, extra)
        results.add("a training step beside a background save", name, slowed, extra)
        results.add("training time that a background save adds", name, beside - alone, extra)
        results.add("a training step beside a background save", "no save", alone / _STEPS_BESIDE_A_SAVE, 0)
        remove(folder / "run")
        gc.collect()


def _steps_alone(work: Workload) -> float:
    began = time.perf_counter()
    for _ in range(_STEPS_BESIDE_A_SAVE):
        _train_step(work, lambda: None)
    slowest = torch.tensor(time.perf_counter() - began)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def _train_step(work: Workload, wait_for_copy: Callable[[], object]) -> float:
    work.forward_and_backward()
    began = time.perf_counter()
    wait_for_copy()
    waited = time.perf_counter() - began
    work.optimizer.step()
    work.optimizer.zero_grad(set_to_none=False)
    return waited


@contextlib.contextmanager
def _our_saves(folder: Path, work: Workload) -> Iterator[Background]:
    state = {"model": work.part, "optimizer": work.optimizer, "layout": work.layout}
    with stagewise.Checkpointer(folder, background=True, **state) as checkpointer:
        yield checkpointer.save, lambda: None, checkpointer.wait


@contextlib.contextmanager
def _stock_saves(folder: Path, work: Workload, threaded: bool) -> Iterator[Background]:
    stock, state, group = Stock(work, 1), work.flat(), dist.new_group(backend="gloo")
    options = StagingOptions(use_pinned_memory=False, use_shared_memory=False, use_non_blocking_copy=False)
    stager = DefaultStager(dataclasses.replace(options, use_async_staging=threaded))
    saves: list[Any] = []

    def start(step: int) -> None:
        destination = stock.options(folder / f"step-{step}")
        saves.append(dcp.async_save(state, process_group=group, async_stager=stager, **destination))

    if threaded:
        yield start, lambda: saves[-1].staging_completion.result(), lambda: saves.pop().upload_completion.result()
    else:
        yield start, lambda: None, lambda: saves.pop().result()
    stager.close()
    dist.destroy_process_group(group)


def _turns(results: Results, contenders: Sequence[T], rounds: int) -> Iterator[T]:
    for number in range(rounds + 1):
        results.warming_up = number == 0
        shift = number % len(contenders)
        yield from (*contenders[shift:], *contenders[:shift])


CASES = {"save": save_and_load, "reshard": reshard, "frozen": frozen, "background": background}
