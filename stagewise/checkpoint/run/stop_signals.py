"""Catching the signals with which a scheduler tells a job to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Collection

from stagewise.checkpoint.run.worker_signals import shielding_workers
from stagewise.errors import ConfigError


class StopSignals:
    """Calls ``on_signal`` in this process, and shields the ``multiprocessing`` workers it starts, until closed."""

    def __init__(self, numbers: Collection[signal.Signals], on_signal: Callable[[], None]) -> None:
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "only the main thread can catch signals, so a stop signal would end the job with no save. Create the "
                "SaveSchedule in the main thread, or pass stop_signals=() and call request_stop() yourself."
            )
        self._on_signal, self._process = on_signal, os.getpid()
        self._handlers = contextlib.ExitStack()
        for number in numbers:
            previous = signal.signal(number, self._handle)
            self._handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)  # This process may be another schedule's worker.
        self._handlers.enter_context(shielding_workers(numbers))

    def close(self) -> None:
        self._handlers.close()

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            _overlook_dead_workers()
            self._on_signal()
        elif number == signal.SIGTERM:  # A child of os.fork inherits this handler, and must still be able to end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _overlook_dead_workers() -> None:
    """Workers that were started too early do die. torch would raise that at once, even within the save."""
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch.utils.data"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
