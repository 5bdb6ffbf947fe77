"""Timing a collective action, and the table of results."""

import gc
import os
import re
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist


class Results:
    """Every figure is that of the slowest, or the hungriest, rank."""

    def __init__(self) -> None:
        self._samples: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
        self.warming_up = False

    def time(self, case: str, contender: str, action: Callable[..., object], *arguments: object) -> None:
        before = start_watching_memory()
        dist.barrier()
        started = time.perf_counter()
        action(*arguments)
        self.add(case, contender, time.perf_counter() - started, peak_memory() - before)

    def add(self, case: str, contender: str, seconds: float, extra_bytes: float) -> None:
        worst = torch.tensor([seconds, extra_bytes], dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if not self.warming_up:
            self._samples[case][contender].append((worst[0].item(), worst[1].item()))

    def table(self) -> str:
        lines = ["| Case | Contender | Median, s | Range, s | Time over Stagewise's | Extra memory per rank, MB |"]
        lines.append("|---" * 6 + "|")
        for case, contenders in self._samples.items():
            ours = statistics.median(seconds for seconds, _ in contenders["Stagewise"])
            for position, (name, samples) in enumerate(
                sorted(contenders.items(), key=lambda row: row[0] != "Stagewise")
            ):
                times = [seconds for seconds, _ in samples]
                median, memory = statistics.median(times), max(extra for _, extra in samples) / 1e6
                figures = f"{median:.3f} | {min(times):.3f}-{max(times):.3f} | {median / ours:.2f} | {memory:.0f}"
                lines.append(f"| {'' if position else case} | {name} | {figures} |")
        return "\n".join(lines)


def start_watching_memory() -> int:
    gc.collect(1)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    return peak_memory()


def peak_memory() -> int:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def remove(path: Path) -> None:
    """Delete a folder, and let the disk settle so that the next contender does not pay for it."""
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
    dist.barrier()


def evict(path: Path) -> None:
    """Drop a folder's files from the page cache."""
    for file in path.iterdir():
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
