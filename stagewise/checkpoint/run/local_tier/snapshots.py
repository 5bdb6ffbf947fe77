"""The snapshots that one launch takes, and those that must stay on the nodes meanwhile."""

import dataclasses
import logging
import time
from collections.abc import Callable, Collection

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.run.live_state import Captured
from stagewise.checkpoint.run.local_tier.folder import FOR_SHARED, SnapshotFile
from stagewise.checkpoint.run.local_tier.lineage import SnapshotName
from stagewise.checkpoint.run.local_tier.tier import LocalTier
from stagewise.checkpoint.save.background import BackgroundSave
from stagewise.checkpoint.save.saver import AuditedState
from stagewise.errors import StorageError

logger = logging.getLogger("stagewise")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One that is known to be whole."""

    name: SnapshotName
    holds: frozenset[str]


class Snapshots:
    """Call it from one thread, on all ranks, and only after ``wait``. ``shared_committed`` is the exception.

    A local disk's failure only warns. ``on_commit`` is called on the coordinator after each snapshot's commit.
    """

    def __init__(self, tier: LocalTier, collectives: Collectives, on_commit: Callable[[], None]) -> None:
        self.tier = tier
        self._collectives, self._on_commit = collectives, on_commit
        self.pending: BackgroundSave[None] | None = None
        self._is_failing = False
        self.start(None, ())

    def start(self, resumed: Snapshot | None, unused: Collection[SnapshotName]) -> None:
        """``unused`` are earlier launches' snapshots that may be whole, and are no older than what was resumed."""
        self.newest = resumed
        self._unused = frozenset(unused)
        self._for_shared: SnapshotName | None = None
        self._last_begun = resumed.name if resumed else None
        self._shared_step: int | None = None

    def wait(self) -> None:
        if self.pending:
            self.pending.finish()
            pending, self.pending = self.pending, None
            pending.result()

    def take(self, launch: str, captured: Captured, state: AuditedState, for_shared: bool, background: bool) -> None:
        """Write a snapshot. Its copy goes to the peers in the background in any case, as that reads only files."""
        name, last = SnapshotName(captured.step, launch), self._last_begun
        if last and last[:2] == name[:2]:
            name = name._replace(repeat=last.repeat + 1)
        self._last_begun = name
        if for_shared:
            self._for_shared = name
            provenance = {**captured.contents.provenance, FOR_SHARED: True}
            captured = captured._replace(contents=dataclasses.replace(captured.contents, provenance=provenance))
        if background:
            self.pending = BackgroundSave(lambda: self._write(name, captured, state, uncached=True)())
        else:
            self.pending = BackgroundSave(self._write(name, captured, state, uncached=False))

    def shared_committed(self, step: int, is_new: bool) -> None:
        """It may be called from the thread that saved, and is not collective. ``is_new``: it was not promoted."""
        self._shared_step = step
        if is_new:
            self._unused = frozenset()

    def close(self) -> bool:
        """Free the nodes' space, if this launch's last shared step is as good as all in it. It is not collective."""
        shared, last = self._shared_step, self._last_begun
        is_done = shared is not None and not (last and last.step > shared)
        if is_done and not any(name.step > (shared or 0) for name in self._unused):
            self.tier.delete_all_but(())
            self.tier.remove_if_empty()
            return True
        if self._collectives.is_coordinator and self.newest and (shared is None or self.newest.name.step > shared):
            logger.warning(
                "Step %d is only in the nodes' local folders, which are left as they are.", self.newest.name.step
            )
        return False

    def _write(self, name: SnapshotName, captured: Captured, state: AuditedState, uncached: bool) -> Callable[[], None]:
        """Returns the rest of the work."""
        self._make_room()
        try:
            unsent = self.tier.write(name, state, captured.contents, captured.started, uncached)
        except StorageError as error:
            self._give_up(name, error)
            return lambda: None
        with self._collectives.coordinator_decides("recording which snapshots count"):
            if self._collectives.is_coordinator:
                self._on_commit()
        snapshot, started = Snapshot(name, captured.saved_as.holds), captured.started
        return lambda: self._finish(snapshot, unsent, started)

    def _finish(self, snapshot: Snapshot, unsent: list[SnapshotFile], started: float) -> None:
        try:
            self.tier.copy_to_peers(snapshot.name, unsent)
        except StorageError as error:
            self._give_up(snapshot.name, error)
            return
        if self._collectives.is_coordinator:
            level = logging.WARNING if self._is_failing else logging.INFO
            again = " Snapshots work again." if self._is_failing else ""
            seconds = time.monotonic() - started
            logger.log(level, "Took a snapshot of step %d in %.2f s.%s", snapshot.name.step, seconds, again)
        self._is_failing, self.newest, self._unused = False, snapshot, frozenset()

    def _give_up(self, name: SnapshotName, error: StorageError) -> None:
        if self._collectives.is_coordinator and not self._is_failing:
            logger.warning("No snapshot of step %d: %s The run goes on with its shared folder.", name.step, error)
        self._is_failing = True
        if self._for_shared == name:
            self._for_shared = None
        self._make_room()

    def _make_room(self) -> None:
        """Keep the last whole snapshot, one that the shared folder still waits for, and those not yet superseded."""
        for_shared, shared = self._for_shared, self._shared_step
        is_awaited = for_shared is not None and (shared is None or shared < for_shared.step)
        newest = self.newest.name if self.newest else None
        self.tier.delete_all_but({newest, for_shared if is_awaited else None, *self._unused})
        self._collectives.max(0)
