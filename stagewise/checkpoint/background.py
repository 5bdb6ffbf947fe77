"""Runs one save at a time on its own thread, while training goes on."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from stagewise.checkpoint.saving import SaveReport

logger = logging.getLogger("stagewise")


class BackgroundSave:
    """``work`` is given a function to call once it no longer reads live tensors."""

    def __init__(self, work: Callable[[Callable[[], None]], SaveReport]) -> None:
        self._copied = threading.Event()
        self._outcome: Future[SaveReport] = Future()
        # Not a daemon, so the interpreter waits for the save before it exits.
        self._thread = threading.Thread(target=self._run, args=(work,), name="stagewise-save")
        self._thread.start()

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
