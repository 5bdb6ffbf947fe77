"""Catching a stop signal that a scheduler sends to every process of a job, and not just to its ranks.

A data loader's worker would die of it, and take the training loop along before that has saved. No handler can prevent
this, since torch installs its own in each worker. So a worker blocks the signals, and a thread there takes them.
"""

import contextlib
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Collection

import torch.utils.data

from stagewise.errors import ConfigError

_PARENT_POLL_SECONDS = 1.0


class StopSignals:
    """Calls ``on_signal`` in this process, and shields the ``multiprocessing`` workers that it forks, until closed."""

    def __init__(self, numbers: Collection[signal.Signals], on_signal: Callable[[], None]) -> None:
        if numbers and threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "only the main thread can catch signals, so a stop signal would end the job with no save. Create the "
                "SaveSchedule in the main thread, or pass stop_signals=() and call request_stop() yourself."
            )
        self._numbers, self._on_signal, self._process = set(numbers), on_signal, os.getpid()
        self._handlers = contextlib.ExitStack()
        for number in numbers:
            previous = signal.signal(number, self._handle)
            self._handlers.callback(signal.signal, number, previous or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)  # This process may be another schedule's worker.
        multiprocessing.util.register_after_fork(self, StopSignals._shield_worker)

    def close(self) -> None:
        self._numbers = set()
        self._handlers.close()

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            _overlook_dead_workers()
            self._on_signal()
        elif number == signal.SIGTERM:  # A child of os.fork inherits this handler, and must still be able to end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _shield_worker(self) -> None:
        if not self._numbers or not hasattr(signal, "sigwaitinfo"):
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        for number in self._numbers:
            signal.signal(number, signal.SIG_DFL)
        arguments = self._numbers, os.getppid()
        threading.Thread(target=_obey_only_the_parent, args=arguments, name="stagewise-signals", daemon=True).start()


def _obey_only_the_parent(numbers: set[signal.Signals], parent: int) -> None:
    """The parent ends a worker with SIGTERM. After a signal from anyone else, it lives as long as its parent."""
    sent: signal.struct_siginfo | None = signal.sigwaitinfo(numbers)
    while os.getppid() == parent and not (sent and sent.si_pid == parent and sent.si_signo == signal.SIGTERM):
        sent = signal.sigtimedwait(numbers, _PARENT_POLL_SECONDS)
    if torch.utils.data.get_worker_info() is not None:
        os._exit(0)  # As torch's own handler does. Its loader takes any other end for a crash.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)


def _overlook_dead_workers() -> None:
    """Workers that were spawned, or forked too early, do die. torch would raise that at once, even within the save."""
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch.utils.data"):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
