"""A run's local tier: writing snapshots, finding the newest that is whole, and keeping their space bounded."""

import contextlib
import dataclasses
import logging
import shutil
import time
from collections.abc import Callable

import xxhash

from stagewise.checkpoint.audit.write_plan import Assignment
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.load.loader import LoadReport
from stagewise.checkpoint.run.local_tier.folder import SnapshotFile, SnapshotFolder
from stagewise.checkpoint.run.local_tier.lineage import Lineage, is_snapshot_name
from stagewise.checkpoint.run.local_tier.nodes import Nodes, ReplicaWork, plan_replica_work
from stagewise.checkpoint.run.local_tier.peer_copy import copy_to_peers
from stagewise.checkpoint.run.local_tier.peer_store import PeerStore
from stagewise.checkpoint.run.local_tier.writer import SnapshotWriter
from stagewise.checkpoint.save.saver import AuditedState, write_with_dcp
from stagewise.checkpoint.storage import LocalStore, PathLike, Store, open_store
from stagewise.errors import CheckpointNotFoundError, ConfigError, CorruptCheckpointError, StorageError
from stagewise.names import summarize_names

logger = logging.getLogger("stagewise")


def local_run_folder(local_folder: PathLike, shared: Store) -> LocalStore:
    """Runs that are given one local folder each get their own in it."""
    local = open_store(local_folder)
    if not isinstance(local, LocalStore):
        raise ConfigError(f"local_folder is {local}. Give a folder on the node's own disk, or in /dev/shm.")
    run = str(shared.path.resolve()) if isinstance(shared, LocalStore) else str(shared)
    return local.child(f"stagewise-{xxhash.xxh3_64_hexdigest(run.encode(errors='surrogateescape'))}")


class LocalTier:
    """Its calls are collective, but for ``forget_after`` and ``delete_all``. A disk's failure only warns."""

    def __init__(self, folder: LocalStore, collectives: Collectives) -> None:
        self._folder = folder
        self._collectives = collectives
        self._nodes = Nodes.discover(collectives, folder)
        self._encoder = IndexEncoder()
        self._planned: Assignment | None = None
        self._work = ReplicaWork(set(), {})
        self._whole: list[tuple[int, str]] = []
        """The step and name of the last snapshots that were written or resumed, oldest first."""
        self._untried: list[tuple[int, str]] = []
        self._is_failing = False
        self.half_loaded: Exception | None = None
        """Why ``resume`` gave up on a snapshot that it had begun to load."""

    @property
    def newest(self) -> tuple[int, str] | None:
        return self._whole[-1] if self._whole else None

    def with_replicas(self, state: AuditedState) -> AuditedState:
        """Add the shards that this rank writes for a replica on another node."""
        if state.assignment is not self._planned:
            everyone = plan_replica_work(state.plan, self._nodes) if state.plan else []
            self._planned, self._work = state.assignment, self._collectives.scatter(everyone)
        copies = [state.held[position] for positions in self._work.for_others.values() for position in positions]
        return state._replace(also_staged=copies)

    def write(
        self, step: int, name: str, state: AuditedState, contents: Contents, started: float, uncached: bool
    ) -> Callable[[], None]:
        """Write a snapshot in place of all but the last one. Returns the rest of the work: the copy for the peers."""
        collectives = self._collectives
        self._whole = self._whole[-1:]
        self._delete_others()
        collectives.max(0)
        folder = SnapshotFolder(str(self._folder.path / name))
        folder.uncached = uncached
        writer = SnapshotWriter(folder, state, self._work, contents, self._encoder)
        try:
            write_with_dcp(collectives, folder, writer, state, started)
        except StorageError as error:
            self._give_up(step, error)
            return lambda: None
        unsent = [file for file in folder.written.values() if file.name not in writer.on_two_nodes]
        return lambda: self._copy_to_peers(step, folder, unsent, started)

    def find(self, lineage: Lineage | None) -> None:
        """Look on all nodes for the snapshots that ``resume`` may try."""
        self._whole, self.half_loaded = [], None
        found = {name for names in self._collectives.gather(self._own_snapshots()) for name in names}
        names = self._collectives.broadcast(found)
        ours = {name: order for name in names if lineage and (order := lineage.order_of(name))}
        if self._collectives.is_coordinator and (others := names - ours.keys()):
            logger.info("Snapshots of another run or of an earlier launch do not count: %s.", summarize_names(others))
        self._untried = [(ours[name][0], name) for name in sorted(ours, key=ours.__getitem__)]

    def resume(self, oldest: int, load: Callable[[Store], LoadReport]) -> LoadReport | None:
        """Load the newest untried snapshot, from step ``oldest`` on, of which every file is intact on some node."""
        while self._untried and self._untried[-1][0] >= oldest:
            step, name = self._untried.pop()
            if report := self._load_if_whole(name, step, load):
                self._whole = [(step, name)]
                return dataclasses.replace(report, step=step, tier="local")
        return None

    def forget_after(self, step: int) -> None:
        self._whole = [(earlier, name) for earlier, name in self._whole if earlier <= step]

    def delete_all(self) -> None:
        self._whole = []
        self._delete_others()
        self._folder.remove_if_empty()

    def _copy_to_peers(self, step: int, folder: SnapshotFolder, files: list[SnapshotFile], started: float) -> None:
        try:
            copy_to_peers(self._collectives, self._nodes, folder, files)
        except StorageError as error:
            self._give_up(step, error)
            return
        if self._collectives.is_coordinator:
            level = logging.WARNING if self._is_failing else logging.INFO
            again = " Snapshots work again." if self._is_failing else ""
            logger.log(level, "Took a snapshot of step %d in %.2f s.%s", step, time.monotonic() - started, again)
        self._is_failing = False
        self._whole.append((step, folder.name))

    def _give_up(self, step: int, error: StorageError) -> None:
        if self._collectives.is_coordinator and not self._is_failing:
            logger.warning("No snapshot of step %d: %s The run goes on with its shared folder.", step, error)
        self._is_failing = True
        self._delete_others()
        self._collectives.max(0)

    def _load_if_whole(self, name: str, step: int, load: Callable[[Store], LoadReport]) -> LoadReport | None:
        """All files are checked before the model is touched, so that a run with nothing else can still start afresh."""
        collectives, location = self._collectives, str(self._folder.path / name)
        beside = self._nodes.ranks_beside(collectives.rank)
        intact = SnapshotFolder(location).intact_files(beside.index(collectives.rank), len(beside))
        store = PeerStore(location, collectives, self._nodes, collectives.all_gather(intact))
        has_begun = False
        try:
            with store.serving():
                with collectives.coordinator_decides("looking for the snapshot's files"):
                    if collectives.is_coordinator:
                        _require_all_files(store)
                has_begun = True
                report = load(store)
        except (CheckpointNotFoundError, CorruptCheckpointError, StorageError) as error:
            self.half_loaded = error if has_begun else self.half_loaded
            if collectives.is_coordinator:
                logger.warning("The snapshot of step %d is not used: %s", step, error)
            return None
        # Before the older snapshot stops counting: a node was replaced, or the job died while it made the copies.
        try:
            alone = [file for file in intact if store.is_on_one_node(file.name)]
            copy_to_peers(collectives, self._nodes, SnapshotFolder(location), alone)
        except StorageError as error:
            if collectives.is_coordinator:
                logger.warning("The snapshot of step %d is left with no second copy: %s", step, error)
        return report

    def _own_snapshots(self) -> list[str]:
        """Those on this node, for its first rank."""
        if self._nodes.first_ranks[self._collectives.rank] == self._collectives.rank:
            with contextlib.suppress(StorageError):
                return [name for name in self._folder.names() if is_snapshot_name(name)]
        return []

    def _delete_others(self) -> None:
        for name in set(self._own_snapshots()) - {name for _, name in self._whole}:
            shutil.rmtree(self._folder.path / name, ignore_errors=True)


def _require_all_files(store: PeerStore) -> None:
    if store.size(commit.MANIFEST) is None:
        raise CorruptCheckpointError("it was never finished, or no node has an intact copy of its manifest.")
    with StoredCheckpoint(store) as stored:
        if lost := stored.contents.file_lengths().keys() - set(store.names()):
            raise CorruptCheckpointError(f"no node has an intact copy of {summarize_names(lost)}.")
