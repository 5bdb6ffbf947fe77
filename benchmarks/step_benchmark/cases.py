"""What is compared. The contenders of a case take turns, in rotating order, after a step to warm up."""

import ctypes
import gc
import importlib.util
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from checkpoint_benchmark.measuring import peak_memory, start_watching_memory
from stagewise import plan_stages
from stagewise.pipeline.planning import stage_units
from step_benchmark import contenders
from step_benchmark.contenders import Step
from step_benchmark.workload import LAYERS, LENGTH, ROWS, Batch, batch_of, chat_lengths, llama

OURS, EVEN = "Stagewise", "torch's 1F1B, even split"
VOCABULARY, SMALL_VOCABULARY, LARGE_VOCABULARY = 32768, 512, 128256


class Sample(NamedTuple):
    seconds: float
    sent_bytes: float
    """By both ranks, if they are on different hosts."""
    last_stages_extra_bytes: float
    loss: float


Samples = dict[str, list[Sample]]


def in_turns(steps: Mapping[str, Step], rounds: int) -> Samples:
    """With no rounds, the step that warms up is the sample."""
    first = {name: _measure(step) for name, step in steps.items()}
    if dist.get_rank() and not all(math.isclose(each.loss, first[OURS].loss, rel_tol=1e-5) for each in first.values()):
        raise AssertionError(f"The contenders' first losses differ: {first}")
    samples: Samples = {name: [] if rounds else [first[name]] for name in steps}
    names = list(steps)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(_measure(steps[name]))
    return samples


def _measure(step: Step) -> Sample:
    gc.collect()
    before = start_watching_memory()
    dist.barrier()
    sent, started = psutil.net_io_counters().bytes_sent, time.perf_counter()
    loss = step()
    dist.barrier()
    seconds, extra = time.perf_counter() - started, peak_memory() - before
    sums = torch.tensor([seconds / 2, psutil.net_io_counters().bytes_sent - sent, extra * dist.get_rank()])
    dist.all_reduce(sums)
    return Sample(*sums.tolist(), loss)


def _best_cut(vocabulary: int, batch: Batch) -> int:
    """By trial, from the even split on, for as long as a step gets faster."""
    seconds: dict[int, float] = {}
    for cut in range(LAYERS // 2, LAYERS):
        step = contenders.torch_1f1b(llama(vocabulary), batch, cut)
        step()
        seconds[cut] = _measure(step).seconds
        if cut >= min(seconds, key=seconds.__getitem__) + 2:
            break
    return min(seconds, key=seconds.__getitem__)


def speed(vocabulary: int, lengths: list[int], rounds: int, best_cuts: dict[int, int]) -> Samples:
    batch = batch_of(lengths, vocabulary)
    if vocabulary not in best_cuts:  # Padding costs these stages as much as tokens, so one search serves.
        best_cuts[vocabulary] = _best_cut(vocabulary, batch)
    builders: dict[str, Callable[[Any, Batch], Step]] = {
        OURS: contenders.stagewise,
        EVEN: partial(contenders.torch_1f1b, cut=LAYERS // 2),
    }
    if (cut := best_cuts[vocabulary]) != LAYERS // 2:
        builders[f"torch's 1F1B, best cut ({cut} + {LAYERS - cut})"] = partial(contenders.torch_1f1b, cut=cut)
    builders["FSDP2"] = contenders.fsdp2
    if importlib.util.find_spec("deepspeed"):
        builders["DeepSpeed's pipeline"] = contenders.deepspeed_pipeline
    return in_turns({name: build(llama(vocabulary), batch) for name, build in builders.items()}, rounds)


def memory() -> Samples:
    """Two microbatches of 2,048 positions. Freed memory goes back to the system, so that each peak is its own."""
    mmap_threshold, trim_threshold = -3, -1
    for option in (mmap_threshold, trim_threshold):
        ctypes.CDLL(None).mallopt(option, 2**16)
    batch, units = batch_of([512] * 8, LARGE_VOCABULARY), stage_units(model := llama(LARGE_VOCABULARY))
    even = plan_stages(model, 2, modules=[units[: 1 + LAYERS // 2], units[1 + LAYERS // 2 :]])
    steps = {
        OURS: contenders.stagewise(llama(LARGE_VOCABULARY), batch, microbatches=2),
        f"{OURS}, even split": contenders.stagewise(model, batch, microbatches=2, layout=even),
        EVEN: contenders.torch_1f1b(llama(LARGE_VOCABULARY), batch, LAYERS // 2, microbatches=2),
    }
    ctypes.CDLL(None).malloc_trim(0)
    return in_turns(steps, 0)


def link(is_tied: bool, rounds: int) -> Samples:
    batch = batch_of([LENGTH] * ROWS, VOCABULARY)
    builders = {OURS: contenders.stagewise, "FSDP2": contenders.fsdp2}
    return in_turns({name: build(llama(VOCABULARY, is_tied), batch) for name, build in builders.items()}, rounds)


def run(case: str, rounds: int, best_cuts: dict[int, int]) -> dict[str, Samples]:
    """The samples of a case, under the titles of its parts."""
    if case == "full":
        return {"Full rows": speed(VOCABULARY, [LENGTH] * ROWS, rounds, best_cuts)}
    if case == "chat":
        return {"Chat lengths": speed(VOCABULARY, chat_lengths(), rounds, best_cuts)}
    if case == "small":
        return {"Full rows, 512 tokens": speed(SMALL_VOCABULARY, [LENGTH] * ROWS, rounds, best_cuts)}
    if case == "memory":
        return {"128,256 tokens": memory()}
    return {"1 Gbit/s, untied": link(False, rounds), "1 Gbit/s, tied": link(True, rounds)}
