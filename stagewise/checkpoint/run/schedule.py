"""When to save: by steps, by the clock, or because the job is told to stop. All ranks decide alike."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple, Self

from stagewise.checkpoint.collectives import Collectives
from stagewise.errors import ConfigError

logger = logging.getLogger("stagewise")

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
"""The signals on which ``SaveSchedule`` has a job save and stop."""

_GO_ON, _SAVE, _STOP = range(3)


class Decision(NamedTuple):
    save: bool
    stop: bool


class SaveSchedule:
    """Ask ``decide`` on every rank after each step. Constructing it is collective too.

    Args:
        every_steps: Save when the step is a multiple of this; 0 for never.
        every_seconds: Save when this long has passed since the last save; 0 for never.
        stop_signals: One of these, to any rank, makes all ranks save at the next step boundary and stop.
        timeout: How long a rank waits for the others to finish their step.
    """

    def __init__(
        self,
        every_steps: int = 0,
        every_seconds: float = 0.0,
        stop_signals: Collection[signal.Signals] = PREEMPTION_SIGNALS,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        if not isinstance(every_steps, int) or every_steps < 0:
            raise ConfigError(f"every_steps is {every_steps!r}. Give a whole number of steps, or 0 for never.")
        if not (isinstance(every_seconds, int | float) and every_seconds >= 0):
            raise ConfigError(f"every_seconds is {every_seconds!r}. Give a number of seconds, or 0 for never.")
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._last_save = time.monotonic()
        self._told_to_stop = False
        self._resources = contextlib.ExitStack()
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals:
                previous = signal.signal(number, self._on_signal)
                self._resources.callback(signal.signal, number, previous or signal.SIG_DFL)
        elif stop_signals:
            logger.warning("Only the main thread can catch signals, so a stop signal will not lead to a save.")
        self._collectives = self._resources.enter_context(Collectives.on_new_group(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def request_stop(self) -> None:
        """Do as a stop signal does."""
        self._told_to_stop = True

    def decide(self, step: int) -> Decision:
        """Clocks and signals differ between ranks, so the most urgent rank's view is everyone's."""
        overdue = 0 < self._every_seconds <= time.monotonic() - self._last_save
        action = self._collectives.max(_STOP if self._told_to_stop else _SAVE if overdue else _GO_ON)
        save = action != _GO_ON or (self._every_steps > 0 and step % self._every_steps == 0)
        if save:
            self._last_save = time.monotonic()
        return Decision(save, stop=action == _STOP)

    def close(self) -> None:
        """Put the earlier signal handlers back."""
        self._resources.close()

    def _on_signal(self, number: int, frame: object) -> None:
        if os.getpid() == self._process:
            self.request_stop()
        elif number == signal.SIGTERM:  # A forked worker inherits this handler, and its parent must be able to end it.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
