"""``Watchdog``: the ranks notice one that is frozen, cut off or stuck, name it, and exit so that they can be restarted.

A collective's timeout cannot do this. It does not know which rank is late, and it must allow for the slowest save. So
each rank has a heartbeat in the process group's store. Rank 0 watches all ranks, and all ranks watch rank 0.
"""

import atexit
import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from stagewise.checkpoint.collectives import Collectives
from stagewise.errors import ConfigError
from stagewise.names import fold_numbers, printable, summarize_names

_SILENT_SHARE = 0.8
"""Of the timeout. The rest is for telling the other ranks, before a collective with the same timeout fails."""
_BUSY_SHARE = 0.02
_VERDICT = "verdict"


class _Beat(NamedTuple):
    number: int = 0
    has_left: bool = False
    still_seconds: float = 0.0
    """How long the training thread has not moved."""
    stuck_at: str = ""
    """Where it is, if it is in a step and does not wait for another rank."""


class Watchdog:
    """Ends the job within ``timeout`` if a rank stops, with a message that names the rank and its host.

    It notices a process that is stopped, and a node that is frozen, cut off or without power. A rank that is only slow,
    as in a long save, is left alone. The ranks exit with status 1 and without unwinding, since they are blocked in
    collectives. Every rank constructs it, in the thread that trains, once there is a process group.

    Args:
        timeout: The longest time from a rank's last sign of life to the end of the others.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=100)) -> None:
        if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
            raise ConfigError(f"timeout is {timeout!r}. Give a timedelta above 0, such as timedelta(seconds=100).")
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ConfigError("there is no process group to watch yet. Create the Watchdog after the Pipeline.")
        self._limit = _SILENT_SHARE * timeout.total_seconds()
        self._interval = min(1.0, timeout.total_seconds() / 25)
        self._trainer = _TrainingThread()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        ranks = Collectives()
        if ranks.size == 1:
            return
        world: Any = dist.group.WORLD
        # A connection of its own, since a store's client serves one call at a time.
        self._store = dist.PrefixStore(f"watchdog/{ranks.broadcast(uuid.uuid4().hex)}", world.get_group_store().clone())
        self._rank, self._own, self._verdict = ranks.rank, _Beat(), ""
        self._store.set(str(ranks.rank), json.dumps(self._own))
        self._store.set(_VERDICT, "")
        self._hosts = ranks.all_gather(socket.gethostname())
        self._beats = dict.fromkeys(range(ranks.size) if ranks.is_coordinator else [0], _Beat())
        self._now = self._store_answered = 0.0
        self._heard = dict.fromkeys(self._beats, 0.0)
        for work in (self._exchange_beats, self._watch):
            self._threads.append(threading.Thread(target=work, name="stagewise-watchdog", daemon=True))
            self._threads[-1].start()
        atexit.register(self.close)  # A thread that returns from the store while Python shuts down aborts the process.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Within the block, also notice a live rank that keeps others waiting, as in a data loader that hangs."""
        self.advance()
        self._trainer.is_in_step = True
        try:
            yield
        finally:
            self._trainer.is_in_step = False

    def advance(self) -> None:
        """Say that a step has made progress. On a GPU, call it between the passes of a step longer than the timeout."""
        self._trainer.advances += 1

    def close(self) -> None:
        """Stop watching. The other ranks no longer expect to hear from this one."""
        atexit.unregister(self.close)
        self._closed.set()
        for thread in self._threads:
            thread.join(self._limit)

    def _exchange_beats(self) -> None:
        """It blocks for as long as the store does not answer, so another thread keeps the time."""
        # The store is gone if its process has ended, which the collectives and the launcher notice by themselves.
        with contextlib.suppress(dist.DistError):
            number = 0
            while not self._closed.wait(self._interval) and not self._beats[0].has_left:
                number += 1
                self._store.set(str(self._rank), json.dumps(self._own._replace(number=number)))
                if self._verdict and self._rank == 0:
                    self._store.set(_VERDICT, self._verdict)
                verdict, *beats = self._store.multi_get([_VERDICT, *map(str, self._beats)])
                self._store_answered = self._now
                self._verdict = self._verdict or verdict.decode()
                for rank, text in zip(self._beats, beats, strict=True):
                    beat = _Beat(*json.loads(text))
                    if beat != self._beats[rank]:
                        self._beats[rank], self._heard[rank] = beat, self._now
            self._store.set(str(self._rank), json.dumps(_Beat(has_left=True)))
        self._closed.set()

    def _watch(self) -> None:
        before = time.monotonic()
        while not self._closed.wait(self._interval):
            # Time in which this process did not run, as when the whole job was suspended, is held against nobody.
            elapsed, before = min(time.monotonic() - before, self._limit / 4), time.monotonic()
            self._now += elapsed
            self._own = self._trainer.observe(elapsed)
            if verdict := self._verdict or self._judge():
                self._end(verdict)

    def _judge(self) -> str:
        silence = {rank: self._now - self._heard[rank] for rank, beat in self._beats.items() if not beat.has_left}
        if max(silence.values(), default=0) < self._limit:
            return _stuck_ranks(self._beats, self._hosts, self._limit - 2 * self._interval)
        if self._now - self._store_answered > self._limit / 2:
            return (
                f"the job's store, beside {_named([0], self._hosts)}, has not answered for {self._limit:.0f} s. That "
                f"node is frozen or cut off, or {printable(self._hosts[self._rank])} is."
            )
        silent = [rank for rank, seconds in silence.items() if seconds > self._limit / 2]
        return f"no sign of life from {_named(silent, self._hosts)} for {self._limit:.0f} s: frozen, cut off or dead."

    def _end(self, verdict: str) -> None:
        if not self._verdict or os.environ.get("LOCAL_RANK", "0") == "0":
            message = f"LostRankError: {verdict} Committed checkpoints are intact.\n"
            os.write(2, message.encode(errors="replace"))  # The training thread may hold the lock of sys.stderr.
        self._verdict = verdict
        if self._rank == 0:
            time.sleep(3 * self._interval)  # The others are told meanwhile.
        os._exit(1)


class _TrainingThread:
    """The thread that constructs it, as another thread sees it."""

    def __init__(self) -> None:
        self.is_in_step, self.advances = False, 0
        self._identity = threading.get_ident()
        self._position: object = None
        self._still_seconds = self._cpu_seconds = 0.0
        # A thread that waits for a GPU spins, so only elsewhere does its CPU time show that one long call is at work.
        counts_cpu_time = hasattr(time, "pthread_getcpuclockid") and not torch.accelerator.is_available()
        self._cpu_clock = time.pthread_getcpuclockid(self._identity) if counts_cpu_time else None

    def observe(self, elapsed: float) -> _Beat:
        stack = []
        for frame, line in traceback.walk_stack(sys._current_frames().get(self._identity)):
            stack.append((frame.f_globals.get("__name__", ""), frame.f_code.co_name, line))
        cpu_seconds = 0.0 if self._cpu_clock is None else time.clock_gettime(self._cpu_clock)
        has_moved = (self.advances, stack) != self._position or cpu_seconds - self._cpu_seconds > _BUSY_SHARE * elapsed
        self._position, self._cpu_seconds = (self.advances, stack), cpu_seconds
        self._still_seconds = 0.0 if has_moved else self._still_seconds + elapsed

        callers = [entry for entry in stack if not entry[0].startswith("torch._")]  # Past the dispatch of operators.
        waits_for_ranks = not callers or callers[0][0].startswith(("torch.distributed.", "stagewise."))
        if has_moved or waits_for_ranks or not self.is_in_step:
            return _Beat(still_seconds=self._still_seconds)
        where = ", called from ".join(f"{module}.{function}:{line}" for module, function, line in callers[:3])
        return _Beat(still_seconds=self._still_seconds, stuck_at=where)


def _stuck_ranks(beats: Mapping[int, _Beat], hosts: Sequence[str], limit: float) -> str:
    """Ranks that all stand still alike, as when all their data is late, keep nobody waiting."""
    stuck = [rank for rank, beat in beats.items() if beat.stuck_at and beat.still_seconds >= limit]
    if not stuck or not any(beat.still_seconds > limit / 2 and not beat.stuck_at for beat in beats.values()):
        return ""
    return (
        f"no progress on {_named(stuck, hosts)} for {limit:.0f} s, while other ranks wait. "
        f"Rank {stuck[0]} is in {printable(beats[stuck[0]].stuck_at)}."
    )


def _named(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    where = printable(summarize_names({hosts[rank] for rank in ranks}))
    return f"rank{'s' * (len(ranks) > 1)} {fold_numbers(ranks)} on {where}"
