"""A run's snapshots as its ``Checkpointer`` sees them: which ones count, and the one that is being written."""

import logging
import threading
import uuid

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.run.local_tier.lineage import Lineage, read_lineage, write_lineage
from stagewise.checkpoint.run.local_tier.tier import LocalTier
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.run.step_folders import RunFolder
from stagewise.checkpoint.save.background import BackgroundSave
from stagewise.checkpoint.save.saver import AuditedState
from stagewise.checkpoint.storage import LocalStore
from stagewise.errors import StorageError

logger = logging.getLogger("stagewise")


class Snapshots:
    """Call it from one thread, on all ranks, and only after ``wait``. ``shared_committed`` is the exception."""

    def __init__(self, local: LocalStore, run: RunFolder, lock: LockedFolder, collectives: Collectives) -> None:
        self.tier = LocalTier(local, collectives)
        self.pending: BackgroundSave[None] | None = None
        self._run, self._lock, self._collectives = run, lock, collectives
        self._lineage: Lineage | None = None
        self._recording = threading.Lock()
        self._newest_begun = -1

    def wait(self) -> None:
        if self.pending:
            self.pending.finish()
            pending, self.pending = self.pending, None
            pending.result()

    def look_for_earlier_launch(self) -> Lineage | None:
        """The record of the launch before, unless the shared folder has been rolled back by hand since."""

        def look() -> Lineage | None:
            lineage = read_lineage(self._run.store)
            if lineage and lineage.shared_step > self._newest_shared():
                logger.warning("Step %d is gone from %s, so no snapshot counts.", lineage.shared_step, self._run.store)
                return None
            return lineage

        found = self._collectives.on_coordinator("looking for snapshots", look)
        self.tier.find(found)
        return found

    def go_on_from(self, step: int, rolled_back_to: int | None) -> None:
        """Make the snapshots up to ``step`` the last of earlier launches to count, and name later ones anew."""
        self.tier.forget_after(step)
        resumed = self.tier.newest[1] if self.tier.newest else None

        def record() -> Lineage:
            lineage = Lineage(uuid.uuid4().hex[:16], resumed, self._newest_shared(step), rolled_back_to)
            with self._recording:
                self._lock.before_write()
                write_lineage(self._run.store, lineage)
                self._lineage = lineage
            return lineage

        lineage = self._collectives.on_coordinator("recording which snapshots count", record)
        if not self._collectives.is_coordinator:
            self._lineage = lineage
        self._newest_begun = self.tier.newest[0] if self.tier.newest else -1

    def before_step(self, step: int, rolled_back_to: int | None) -> None:
        """Before either tier gets ``step``: a snapshot of that step or a later one must no longer count."""
        if self._lineage is None or step <= self._newest_begun:
            self.go_on_from(step - 1, rolled_back_to)

    def take(self, step: int, state: AuditedState, contents: Contents, started: float, background: bool) -> None:
        """Write a snapshot. Its copy goes to the peers in the background in any case, as that reads only files."""
        if self._lineage is None:
            raise RuntimeError("before_step() was not called")
        self._newest_begun, name = step, self._lineage.snapshot_name(step)
        if background:
            self.pending = BackgroundSave(lambda: self.tier.write(step, name, state, contents, started, True)())
        else:
            self.pending = BackgroundSave(self.tier.write(step, name, state, contents, started, False))

    def shared_committed(self, step: int) -> None:
        """It may be called from the thread that saved, and is not collective."""
        with self._recording:
            if self._lineage is None:
                return
            self._lineage = self._lineage._replace(shared_step=step)
            if self._collectives.is_coordinator:
                try:
                    write_lineage(self._run.store, self._lineage)
                except StorageError as error:
                    logger.warning("The record of the snapshots was not updated: %s", error)

    def close(self) -> None:
        """Free the nodes' space, unless a snapshot may be newer than the shared folder. It is not collective."""
        lineage, self._lineage = self._lineage, None
        if lineage is None:
            return
        if self._newest_begun <= lineage.shared_step:
            self.tier.delete_all()
        elif self._collectives.is_coordinator and self.tier.newest and self.tier.newest[0] > lineage.shared_step:
            logger.warning(
                "Step %d is only in the nodes' local folders, which are left as they are.", self.tier.newest[0]
            )

    def _newest_shared(self, at_most: float = float("inf")) -> int:
        return max((step for step in self._run.steps() if step <= at_most), default=-1)
