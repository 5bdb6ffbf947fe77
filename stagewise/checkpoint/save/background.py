"""Runs a save on its own thread, while training goes on."""

import concurrent.futures.thread
import logging
import threading
from collections.abc import Callable

from stagewise.checkpoint.save.saver import SaveReport

logger = logging.getLogger("stagewise")

_THREAD_NAME = "stagewise-save"


class BackgroundSave:
    """The outcome of a save, which is raised or returned only when it is asked for."""

    def __init__(self) -> None:
        self._outcome: concurrent.futures.Future[SaveReport] = concurrent.futures.Future()

    def start(self, write: Callable[[], SaveReport]) -> None:
        threading.Thread(target=self._run, args=(write,), name=_THREAD_NAME, daemon=False).start()

    def fail(self, error: BaseException) -> None:
        logger.error("A background save failed: %s", error)
        self._outcome.set_exception(error)

    @property
    def failed(self) -> bool:
        return self._outcome.done() and self._outcome.exception() is not None

    def finish(self) -> None:
        """Wait for the end. Not with ``join``: once interrupted, that takes the thread for ended, and exit too."""
        self._outcome.exception()

    def result(self) -> SaveReport:
        return self._outcome.result()

    def _run(self, write: Callable[[], SaveReport]) -> None:
        try:
            self._outcome.set_result(write())
        except BaseException as error:
            self.fail(error)


def _wait_for_saves() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


# At exit Python closes its thread pools before it waits for threads, and S3 clients look hosts up in such a pool.
# These hooks run last in, first out, so ours precedes that of concurrent.futures.thread. atexit's come too late.
threading._register_atexit(_wait_for_saves)  # type: ignore[attr-defined]
