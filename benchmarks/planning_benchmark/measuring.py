"""Time and peak memory, each measurement in a process of its own."""

import gc
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class SaveCost(NamedTuple):
    plan_seconds: float
    commit_seconds: float
    repeated_seconds: float
    """The plan and the commit of the next save."""
    peak_bytes: int
    """Beyond the ranks' plans."""
    chunks: int


class OpenCost(NamedTuple):
    seconds: float
    peak_bytes: int


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(measure: Callable[..., T], *arguments: object) -> T:
    """A process's peak memory never falls. Automatic garbage collection is off there, as in torchtitan's trainer."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=gc.disable) as pool:
        return pool.submit(measure, *arguments).result()
