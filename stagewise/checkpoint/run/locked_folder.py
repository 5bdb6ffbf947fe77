"""A run's folder while a job saves to it: locked, shown to be shared, and cleared up after each commit."""

import contextlib
import logging
import threading
import uuid

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.run.lock import FolderLock, lock_folder
from stagewise.checkpoint.run.retention import Metrics, Retention
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.storage.visibility import wait_for_file
from stagewise.errors import StorageError

logger = logging.getLogger("stagewise")

_PROBE_FILE = ".stagewise-probe"


class LockedFolder:
    """Every rank has one. The coordinator's holds the lock and does the work, and the others do nothing."""

    def __init__(self, folder: RunFolder, retention: Retention) -> None:
        self.folder = folder
        self.retention = retention
        self._lock: FolderLock | None = None
        self._confirming = threading.Lock()
        self._has_warned = False

    def open(self, collectives: Collectives) -> None:
        """Lock the folder, clear what dead saves left, and show that all ranks see it. It is collective."""
        store = self.folder.store
        token = collectives.on_coordinator("locking the folder", self._lock_and_mark)
        try:
            with collectives.all_or_none("looking for the folder"):
                wait_for_file(store, _PROBE_FILE, lambda found: found == token)
        finally:
            if self._lock:
                with contextlib.suppress(StorageError):  # Raised here, it would reach one rank only.
                    store.delete(_PROBE_FILE)

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def check_metrics(self, step: int, metrics: Metrics) -> None:
        """Warn once if the metric of ``keep_best`` may be misspelt."""
        best = self.retention.keep_best
        if best and best.metric not in metrics and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Step %d has no metric %r (it has: %s). Until a step has it, the best by each other metric are kept.",
                *(step, best.metric, ", ".join(metrics) or "none"),
            )

    def before_write(self) -> None:
        """Raise if the folder is no longer this job's."""
        with self._confirming:
            if self._lock:
                self._lock.confirm()

    def after_commit(self, step: int) -> None:
        """Delete the steps that have expired. The new one is safe, so a failure is no reason to stop training."""
        if not self._lock:
            return
        try:
            if self.retention.keep:
                self.before_write()
                self.folder.delete_expired(self.retention, step)
        except StorageError as error:
            logger.warning("Old steps were not deleted: %s", error)

    def _lock_and_mark(self) -> bytes:
        self._lock = lock_folder(self.folder.store)
        self.folder.clear_leftovers()
        if not self.retention.keep and (self.retention.keep_every or self.retention.keep_best):
            logger.warning(
                "keep is 0, which keeps all steps. For keep_every and keep_best to matter, set it to 1 or more."
            )
        token = uuid.uuid4().hex.encode()
        self.folder.store.put(_PROBE_FILE, token)
        return token
