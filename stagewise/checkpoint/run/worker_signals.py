"""Letting ``multiprocessing`` workers outlive a stop signal that a scheduler sends to every process of a job.

A data loader's worker would die of it, and take the training loop along before that has saved. No handler can prevent
this, since torch installs its own in each worker. So a worker starts with the signals blocked, which lasts through a
fork and into a new interpreter, and a thread there takes them.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Collection, Iterator
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, cast

import torch.utils.data

_PARENT_POLL_SECONDS = 1.0

_plain_start = BaseProcess.start
_shielded: list[signal.Signals] = []
_ever_shielded: set[signal.Signals] = set()


@contextlib.contextmanager
def shielding_workers(numbers: Collection[signal.Signals]) -> Iterator[None]:
    """The workers that are started in this block ignore these signals, unless their parent ends them."""
    if not numbers or not hasattr(signal, "sigwaitinfo"):
        yield
        return
    # multiprocessing has no hook that runs in a spawned worker. The replacement stays after the block, because a fork
    # server that was started in it hands the blocked signals on to later workers too, which must unblock them.
    cast(Any, BaseProcess).start = _start
    _ever_shielded.update(numbers)
    _shielded.extend(numbers)
    try:
        yield
    finally:
        for number in numbers:
            _shielded.remove(number)


def _start(process: Any) -> None:
    numbers, method = set(_shielded), process._start_method or multiprocessing.get_start_method()
    if "run" in vars(process) or (not numbers and method != "forkserver"):
        _plain_start(process)
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        if method != "fork":
            resource_tracker.ensure_running()  # The start would do this, and unblock SIGTERM as it does.
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        process.run = partial(_run, process, numbers, _ever_shielded - numbers)
        _plain_start(process)
    finally:
        vars(process).pop("run", None)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run(process: BaseProcess, shielded: set[signal.Signals], unshielded: set[signal.Signals]) -> None:
    """What a worker runs in place of its own ``run``."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, unshielded)
    if shielded:
        signal.pthread_sigmask(signal.SIG_BLOCK, shielded)  # Its fork server may be older than the shield.
        for number in shielded:
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=_obey_only_the_parent, args=(shielded,), name="stagewise-signals", daemon=True).start()
    type(process).run(process)


def _obey_only_the_parent(numbers: set[signal.Signals]) -> None:
    """The parent ends a worker with SIGTERM. After a signal from anyone else, it lives as long as its parent.

    Two SIGTERMs that both come while a spawned worker is still importing count as the first one alone.
    """
    parent: Any = multiprocessing.parent_process()
    creator = os.getppid()  # The parent or its fork server. Forked siblings can make a dead parent seem alive.
    sent: signal.struct_siginfo | None = signal.sigwaitinfo(numbers)
    while os.getppid() == creator and parent.is_alive():
        if sent and sent.si_pid == parent.pid and sent.si_signo == signal.SIGTERM:
            break
        sent = signal.sigtimedwait(numbers, _PARENT_POLL_SECONDS)
    if torch.utils.data.get_worker_info() is not None:
        os._exit(0)  # As torch's own handler does. Its loader takes any other end for a crash.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)
