"""A run's two tiers, the shared folder and the nodes' snapshots, and all that depends on both."""

import contextlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.live_state import Captured
from stagewise.checkpoint.run.local_tier.lineage import LineageFile, SnapshotName
from stagewise.checkpoint.run.local_tier.promotion import promote
from stagewise.checkpoint.run.local_tier.snapshots import Snapshot, Snapshots
from stagewise.checkpoint.run.local_tier.tier import LocalTier
from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.run.step_folders import state_held_by
from stagewise.checkpoint.run.step_order import SavedStep, StepOrder
from stagewise.checkpoint.save.background import BackgroundSave
from stagewise.checkpoint.save.saver import AuditedState, Saver, SaveReport
from stagewise.checkpoint.save.staging import Stager
from stagewise.errors import CorruptCheckpointError, StorageError
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


@dataclass(frozen=True)
class SaveOptions:
    layout: Layout | None
    background: bool
    link_frozen: bool
    announce: Callable[[int, SaveReport], None]


class Tiers:
    """Shared saves are written over ``writing``. All else runs over ``collectives``, which may be the same."""

    def __init__(
        self,
        collectives: Collectives,
        writing: Collectives,
        lock: LockedFolder,
        local: LocalTier | None,
        order: StepOrder,
        options: SaveOptions,
    ) -> None:
        self.collectives, self._writing = collectives, writing
        self.folder, self._lock, self._order, self._options = lock.folder, lock, order, options
        self.saver = Saver(collectives, writing)
        self.lineage = LineageFile(lock.folder, lock)
        self.snapshots = Snapshots(local, collectives, self._claim_lineage) if local else None
        self._stager, self._spare_stager = Stager(), Stager()
        self._pending: BackgroundSave[SaveReport] | None = None
        self._launch = ""
        self._resumed: str | None = None
        self._rolled_back_to: int | None = None

    @property
    def in_background(self) -> list[BackgroundSave[Any]]:
        return [pending for pending in (self._pending, self.snapshots and self.snapshots.pending) if pending]

    def start(
        self, resumed: Snapshot | SavedStep | None, seen: set[SnapshotName], rolled_back_to: int | None = None
    ) -> None:
        """Go on from a step of either tier. ``seen`` are the snapshots on the nodes that may be whole."""
        snapshot = resumed if isinstance(resumed, Snapshot) else None
        shared = resumed if isinstance(resumed, SavedStep) else None
        step = snapshot.name.step if snapshot else shared.step if shared else -1
        self._launch = self.collectives.broadcast(uuid.uuid4().hex[:16])
        self._resumed, self._rolled_back_to = str(snapshot.name) if snapshot else None, rolled_back_to
        self._order.start(step, shared)
        if self.snapshots:
            self.snapshots.start(snapshot, [name for name in seen if name.step >= step])

    def save(self, captured: Captured, with_snapshot: bool) -> SaveReport | None:
        """Call it after ``wait``. In the background it returns ``None``, and keeps even the audit's error for later."""
        self._promote_if_fuller_than(captured)
        self._order.require_no_less(captured.saved_as)
        if self.collectives.is_coordinator:
            self._lock.check_metrics(captured.step, captured.contents.metrics)
        try:
            state = self._prepare(captured, self._stager)
            if self.snapshots and with_snapshot:
                self.snapshots.take(self._launch, captured, state, True, self._options.background)
        except Exception as error:
            if not self._options.background:
                raise
            self._pending = BackgroundSave(error)
            return None
        if not self._options.background:
            return self._write_shared(captured, state)
        self._pending = BackgroundSave(lambda: self._write_shared(captured, state))
        return None

    def snapshot(self, snapshots: Snapshots, captured: Captured) -> None:
        """A shared save may be running, and reading the first stager's copy."""
        self._promote_if_fuller_than(captured)
        is_read = self._pending and self._pending.is_running
        state = self._prepare(captured, self._spare_stager if is_read else self._stager)
        snapshots.take(self._launch, captured, state, False, self._options.background)

    def promote(self, snapshots: Snapshots, name: SnapshotName) -> None:
        """Copy a snapshot to the shared folder. It deletes nothing. No save may be running."""
        collectives = self.collectives
        collectives.on_coordinator("confirming the lock", self._lock.before_write)
        try:
            with snapshots.tier.open(name) as store:
                holds = collectives.on_coordinator("reading", lambda: state_held_by(StoredCheckpoint(store).contents))
                report = promote(collectives, store, self.folder.step(name.step))
        except CorruptCheckpointError as error:
            if collectives.is_coordinator:
                logger.error("The snapshot of step %d cannot be copied to the shared folder: %s", name.step, error)
            return
        logger.info("%s, from its snapshot", report)
        self._order.committed(SavedStep(name.step, holds))
        snapshots.shared_committed(name.step, is_new=False)
        collectives.on_coordinator("recording which snapshots count", lambda: self.lineage.move_to(name.step))
        with collectives.all_or_none("on_saved"):
            self._options.announce(name.step, report)

    def wait(self) -> SaveReport | None:
        self.finish()  # If this is interrupted, the save still runs and must not be forgotten.
        pending, self._pending = self._pending, None
        if self.snapshots:
            self.snapshots.wait()
        return pending.result() if pending else None

    def finish(self) -> None:
        """Wait for the threads, and leave their errors for ``wait``."""
        for running in self.in_background:
            running.finish()

    def close(self) -> None:
        """Call it after ``finish``, while the folder is still locked. It is not collective."""
        self._stager.close()
        self._spare_stager.close()
        if self.snapshots and self.snapshots.close() and self.collectives.is_coordinator:
            with contextlib.suppress(StorageError):  # It names snapshots that are gone, which does no harm.
                self.lineage.delete()

    def _promote_if_fuller_than(self, captured: Captured) -> None:
        """State with no optimizer, for one, must not end a snapshot that is the newest step to have it."""
        snapshots = self.snapshots
        if snapshots and snapshots.newest and not snapshots.newest.holds <= captured.saved_as.holds:
            self.wait()
            name = snapshots.newest.name
            if name.step > max(self.collectives.on_coordinator("listing the steps", self.folder.steps), default=-1):
                self.promote(snapshots, name)

    def _prepare(self, captured: Captured, stager: Stager) -> AuditedState:
        """Do all that reads live state."""
        captured.contents.provenance = {
            **captured.contents.provenance,
            "retention": self._lock.retention.to_json(),
            "rolled_back_to": self._rolled_back_to,
            "launch": self._launch,
        }
        state = self.saver.prepare(self.folder.step(captured.step), captured.held, self._options.layout)
        if self.snapshots:
            state = self.snapshots.tier.with_replicas(state)
        if self._options.background:
            state = self.saver.stage(state, stager)
        self._order.newest = captured.step
        return state

    def _write_shared(self, captured: Captured, state: AuditedState) -> SaveReport:
        collectives, step, store = self._writing, captured.step, self.folder.step(captured.step)
        store.uncached = self._options.background
        with collectives.coordinator_decides("confirming the lock"):
            self._lock.before_write()
        report = self.saver.write(store, state, captured.contents, captured.started, self._options.link_frozen)
        logger.info("%s", report)
        self._order.committed(captured.saved_as)
        if self.snapshots:
            self.snapshots.shared_committed(step, is_new=True)
        if collectives.is_coordinator:
            self._record_shared_step(step)
        with collectives.all_or_none("on_saved"):
            self._options.announce(step, report)
        with collectives.coordinator_decides("retention"):
            self._lock.after_commit(step)
        return report

    def _record_shared_step(self, step: int) -> None:
        """The step names its launch, so earlier launches' snapshots stop counting even if this fails."""
        try:
            if self.snapshots:
                self._claim_lineage(step)
            else:
                self.lineage.delete()
        except StorageError as error:
            logger.warning("The record of the snapshots was not updated: %s", error)

    def _claim_lineage(self, shared_step: int | None = None) -> None:
        self.lineage.claim(self._launch, self._resumed, self._rolled_back_to, shared_step)
