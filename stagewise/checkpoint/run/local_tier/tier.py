"""The nodes' local folders as one place: listing, writing, opening and deleting snapshots on all of them."""

import contextlib
import logging
from collections.abc import Collection, Iterator

from stagewise.checkpoint.audit.write_plan import Assignment
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.run.local_tier.disk import LocalDisk, Sighting
from stagewise.checkpoint.run.local_tier.folder import SnapshotFile
from stagewise.checkpoint.run.local_tier.lineage import Lineage, SnapshotName
from stagewise.checkpoint.run.local_tier.nodes import Nodes, ReplicaWork, plan_replica_work
from stagewise.checkpoint.run.local_tier.peer_copy import copy_to_peers
from stagewise.checkpoint.run.local_tier.peer_store import PeerStore
from stagewise.checkpoint.run.local_tier.writer import SnapshotFiles
from stagewise.checkpoint.save.descriptions import AuditDescription
from stagewise.checkpoint.save.saver import AuditedState, write_with_dcp
from stagewise.checkpoint.save.writer import AtomicStorageWriter
from stagewise.errors import CorruptCheckpointError, StorageError
from stagewise.names import summarize_names

logger = logging.getLogger("stagewise")


class LocalTier:
    """It decides nothing. Its calls are collective, but for those that delete."""

    def __init__(self, disk: LocalDisk, collectives: Collectives, link_frozen: bool) -> None:
        self._link_frozen = link_frozen
        self._disk = disk
        self._collectives = collectives
        self._nodes = Nodes.discover(collectives, disk.folder)
        self._is_first_on_node = self._nodes.first_ranks[collectives.rank] == collectives.rank
        self._encoder = IndexEncoder()
        self._planned: Assignment | None = None
        self._work = ReplicaWork(set(), {})

    def sightings(self, lineage: Lineage | None) -> set[Sighting]:
        self._disk.follow_a_move(lineage)
        seen = self._collectives.gather(self._disk.sightings() if self._is_first_on_node else [])
        return self._collectives.broadcast({sighting for on_node in seen for sighting in on_node})

    def with_replicas(self, state: AuditedState) -> AuditedState:
        """Add the shards that this rank writes for a replica on another node."""
        if state.assignment is not self._planned:
            everyone = plan_replica_work(state.plan, self._nodes) if state.plan else []
            self._planned, self._work = state.assignment, self._collectives.scatter(everyone)
        copies = [state.held[position] for positions in self._work.for_others.values() for position in positions]
        return state._replace(also_staged=copies)

    def write(
        self, name: SnapshotName, state: AuditedState, contents: Contents, started: float, uncached: bool
    ) -> list[SnapshotFile]:
        """Write and commit a snapshot. Returns this rank's files that are on one node only."""
        folder = self._disk.snapshot(name)
        folder.uncached = uncached
        files = SnapshotFiles(folder, state, self._work, self._link_frozen)
        description = AuditDescription(state.plan, contents)
        writer = AtomicStorageWriter.after_audit(folder, description, files.write, self._encoder, is_shared=False)
        write_with_dcp(self._collectives, folder, writer, state, started)
        return [file for file in folder.written.values() if file.name not in files.on_two_nodes]

    def copy_to_peers(self, name: SnapshotName, files: list[SnapshotFile]) -> None:
        copy_to_peers(self._collectives, self._nodes.peer, self._disk.snapshot(name), files)

    @contextlib.contextmanager
    def open(self, name: SnapshotName) -> Iterator[PeerStore]:
        """A snapshot of which every file is intact on some node. The block must end with a collective."""
        collectives, folder = self._collectives, self._disk.snapshot(name)
        beside = self._nodes.ranks_beside(collectives.rank)
        intact = folder.intact_files(beside.index(collectives.rank), len(beside))
        store = PeerStore(folder.location, collectives, self._nodes, collectives.all_gather(intact))
        with store.serving():
            with collectives.coordinator_decides("looking for the snapshot's files"):
                if collectives.is_coordinator:
                    _require_all_files(store)
            yield store

    def restore_second_copies(self, name: SnapshotName, store: PeerStore) -> None:
        """A node was replaced, or the job died while it made the copies."""
        try:
            self.copy_to_peers(name, store.files_with_no_second_copy())
        except StorageError as error:
            if self._collectives.is_coordinator:
                logger.warning("The snapshot of step %d is left with no second copy: %s", name.step, error)

    def delete_all_but(self, kept: Collection[SnapshotName | None]) -> None:
        if self._is_first_on_node:
            self._disk.delete_all_but(kept)

    def remove_if_empty(self) -> None:
        self._disk.folder.remove_if_empty()


def _require_all_files(store: PeerStore) -> None:
    if store.size(commit.MANIFEST) is None:
        raise CorruptCheckpointError("it was never finished, or no node has an intact copy of its manifest.")
    with StoredCheckpoint(store) as stored:
        if lost := stored.contents.file_lengths().keys() - set(store.names()):
            raise CorruptCheckpointError(f"no node has an intact copy of {summarize_names(lost)}.")
