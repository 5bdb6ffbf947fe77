"""How long work tells its caller how far it has come."""

import threading
from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""


class Meter:
    """Adds up the bytes that any number of threads have got through."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._total = total
        self._progress = progress
        self._lock = threading.Lock()
        self._done = 0
        self.advance(0)

    def advance(self, count: int) -> None:
        """Count more bytes as done."""
        if self._progress:
            with self._lock:
                self._done += count
                self._progress(self._done, self._total)
