"""Runs one save at a time on its own thread, while training goes on."""

import concurrent.futures.thread
import logging
import threading
from collections.abc import Callable

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from stagewise.checkpoint.save.saver import SaveReport

logger = logging.getLogger("stagewise")

_THREAD_NAME = "stagewise-save"
_copying: set[threading.Event] = set()


class BackgroundSave:
    """``work`` is given a function to call once it no longer reads live tensors."""

    def __init__(self, work: Callable[[Callable[[], None]], SaveReport]) -> None:
        self._copied = threading.Event()
        self._outcome: concurrent.futures.Future[SaveReport] = concurrent.futures.Future()
        _copying.add(self._copied)
        threading.Thread(target=self._run, args=(work,), name=_THREAD_NAME, daemon=False).start()

    @property
    def failed(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is not None

    def wait_for_snapshot(self) -> None:
        self._copied.wait()

    def finish(self) -> None:
        """Wait for the end. Not with ``join``: once interrupted, that takes the thread for ended, and exit too."""
        self._outcome.exception()

    def result(self) -> SaveReport:
        return self._outcome.result()

    def _run(self, work: Callable[[Callable[[], None]], SaveReport]) -> None:
        try:
            self._outcome.set_result(work(self._copied.set))
        except BaseException as error:
            logger.error("A background save failed: %s", error)
            self._outcome.set_exception(error)
        finally:
            self._copied.set()
            _copying.discard(self._copied)


def steps_waiting_for_snapshots() -> RemovableHandle:
    """Make every optimizer wait, saved or not: a fused step changes weights and leaves no trace of it."""

    def wait(*_: object) -> None:
        for copied in tuple(_copying):
            copied.wait()

    return register_optimizer_step_pre_hook(wait)


def _wait_for_saves() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


# At exit Python closes its thread pools before it waits for threads, and S3 clients look hosts up in such a pool.
# These hooks run last in, first out, so ours precedes that of concurrent.futures.thread. atexit's come too late.
threading._register_atexit(_wait_for_saves)  # type: ignore[attr-defined]
