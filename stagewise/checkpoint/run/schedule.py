"""When to save: by steps, by the clock, or because the job is told to stop. All ranks decide alike."""

import contextlib
import signal
import time
from collections.abc import Collection
from datetime import timedelta
from typing import NamedTuple, Self

from stagewise.checkpoint.run.gloo_groups import gloo_group
from stagewise.checkpoint.run.stop_signals import StopSignals
from stagewise.errors import ConfigError

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
"""The signals on which ``SaveSchedule`` has a job save and stop."""

_GO_ON, _SAVE, _STOP = range(3)


class Decision(NamedTuple):
    """What to do after a step. ``snapshot`` is never set with ``save``, which writes to both tiers."""

    save: bool
    stop: bool
    snapshot: bool


class SaveSchedule:
    """Ask ``decide`` on every rank after each step. Constructing it is collective too.

    Args:
        every_steps: Save when the step is a multiple of this; 0 for never.
        every_seconds: Save when this long has passed since the last save; 0 for never.
        stop_signals: One of these, to any rank, makes all ranks save at the next step boundary and stop.
            Workers that are started from now on, such as a ``DataLoader``'s, outlive it. It takes the main thread.
        timeout: How long a rank waits for the others to finish their step.
        snapshot_every_steps: Set ``snapshot`` in the decision when the step is a multiple of this; 0 for never.
    """

    def __init__(
        self,
        every_steps: int = 0,
        every_seconds: float = 0.0,
        stop_signals: Collection[signal.Signals] = PREEMPTION_SIGNALS,
        timeout: timedelta = timedelta(minutes=30),
        snapshot_every_steps: int = 0,
    ) -> None:
        for name, steps in (("every_steps", every_steps), ("snapshot_every_steps", snapshot_every_steps)):
            if not isinstance(steps, int) or steps < 0:
                raise ConfigError(f"{name} is {steps!r}. Give a whole number of steps, or 0 for never.")
        if not (isinstance(every_seconds, int | float) and every_seconds >= 0):
            raise ConfigError(f"every_seconds is {every_seconds!r}. Give a number of seconds, or 0 for never.")
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._snapshot_every_steps = snapshot_every_steps
        self._last_save = time.monotonic()
        self._told_to_stop = self._told_to_save = False
        self._resources = contextlib.ExitStack()
        self._resources.callback(StopSignals(stop_signals, self.request_stop).close)
        self._channel = self._resources.enter_context(gloo_group(timeout, own_collectives=False)).new_channel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def request_stop(self) -> None:
        """Do as a stop signal does."""
        self._told_to_stop = True

    def request_save(self) -> None:
        """Have the next decision be a save, on all ranks. One rank's call is enough."""
        self._told_to_save = True

    def decide(self, step: int) -> Decision:
        """Clocks and signals differ between ranks, so the most urgent rank's view is everyone's."""
        requested, self._told_to_save = self._told_to_save, False
        due = requested or 0 < self._every_seconds <= time.monotonic() - self._last_save
        action = self._channel.max(_STOP if self._told_to_stop else _SAVE if due else _GO_ON)
        save = action != _GO_ON or (self._every_steps > 0 and step % self._every_steps == 0)
        if save:
            self._last_save = time.monotonic()
        snapshot = not save and self._snapshot_every_steps > 0 and step % self._snapshot_every_steps == 0
        return Decision(save, action == _STOP, snapshot)

    def close(self) -> None:
        """Put the earlier signal handlers back."""
        self._resources.close()
