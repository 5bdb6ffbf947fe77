"""How long each stage of this rank computes, beside how long its steps take."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

WHOLE_STEP = -1


class BusyTime:
    """On an accelerator it records events, and reads them only once they have passed, so that nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: defaultdict[int, float] = defaultdict(float)
        self._events: list[tuple[int, Any, Any]] = []

    @contextlib.contextmanager
    def of(self, stage: int) -> Iterator[None]:
        """Count the block for a stage, or for ``WHOLE_STEP``."""
        if self._device.type == "cpu":
            started = time.perf_counter()
            yield
            self._seconds[stage] += time.perf_counter() - started
            return
        start, end = (torch.Event(self._device, enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self._events.append((stage, start, end))
        while self._events and self._events[0][2].query():
            self._read_event()

    def shares(self) -> dict[int, float]:
        """By stage, since the last call."""
        while self._events:
            self._read_event()
        seconds, self._seconds = self._seconds, defaultdict(float)
        whole = seconds.pop(WHOLE_STEP, 0.0)
        return {stage: busy / whole for stage, busy in seconds.items() if whole}

    def _read_event(self) -> None:
        stage, start, end = self._events.pop(0)
        end.synchronize()
        self._seconds[stage] += start.elapsed_time(end) / 1000
