"""Runs a save on its own thread, while training goes on."""

import concurrent.futures.thread
import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

logger = logging.getLogger("stagewise")

_THREAD_NAME = "stagewise-save"


class BackgroundSave(Generic[T]):
    """Starts ``write``, unless that is an error already. The outcome is raised or returned only when asked for."""

    def __init__(self, write: Callable[[], T] | Exception) -> None:
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        if isinstance(write, Exception):
            self._fail(write)
        else:
            threading.Thread(target=self._run, args=(write,), name=_THREAD_NAME, daemon=False).start()

    @property
    def failed(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is not None

    @property
    def is_running(self) -> bool:
        return not self._outcome.done()

    def finish(self) -> None:
        """Wait for the end. Not with ``join``: once interrupted, that takes the thread for ended, and exit too."""
        self._outcome.exception()

    def result(self) -> T:
        return self._outcome.result()

    def _run(self, write: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(write())
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        logger.error("A background save failed: %s", error)
        self._outcome.set_exception(error)


def _wait_for_saves() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


# At exit Python closes its thread pools before it waits for threads, and S3 clients look hosts up in such a pool.
# These hooks run last in, first out, so ours precedes that of concurrent.futures.thread. atexit's come too late.
threading._register_atexit(_wait_for_saves)  # type: ignore[attr-defined]
