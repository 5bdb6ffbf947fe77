"""The storage writer with which ``dcp.save`` checksums what it writes and commits it atomically."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import CHANGING
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.save.descriptions import AuditDescription, PlannerDescription
from stagewise.checkpoint.save.rank_files import RankFiles
from stagewise.checkpoint.storage import PathLike, Store, StoreByCheckpointId, open_store
from stagewise.checkpoint.storage.visibility import not_shared, wait_for_file
from stagewise.errors import ConfigError, IncompleteCheckpointError, StagewiseError, StorageError
from stagewise.names import summarize_names

WriteFiles = Callable[[RankFiles, Sequence[WriteItem]], list[WrittenFile]]
"""Shares a rank's items out among its data files, and writes those."""


def write_one_file(files: RankFiles, items: Sequence[WriteItem]) -> list[WrittenFile]:
    return [files.write(CHANGING, items)[0]] if items else []


@dataclasses.dataclass
class Destination:
    """What the coordinator tells a rank, to name its files."""

    rank: int
    save_id: str
    known_shards: tuple[str, ...]
    """The digests of the lists of shards that the coordinator has kept from this rank's last save."""
    used: bool = False


class AtomicStorageWriter(StoreByCheckpointId, StorageWriter):
    """A writer for ``dcp.save`` and ``dcp.async_save``, with any planner, in place of ``FileSystemWriter``.

    Each block is hashed as it is written, and one last small write commits the save. Whenever the job dies, the folder
    holds the whole new checkpoint, the whole one that was there before, or none. Stock DCP reads the result.
    What a failed save leaves behind is deleted by the next save to the same folder.

    Args:
        path: A folder or an fsspec URL that all ranks share.
        details: JSON data to record in the manifest.
    """

    def __init__(self, path: PathLike | Store, *, details: Mapping[str, Any] | None = None) -> None:
        self._store = open_store(path)
        self._description: PlannerDescription | AuditDescription = PlannerDescription(details or {})
        self._write_files: WriteFiles = write_one_file
        self._encoder = IndexEncoder()
        self._is_shared = True
        self._save_id = ""

    @classmethod
    def after_audit(
        cls, store: Store, description: AuditDescription, write: WriteFiles, encoder: IndexEncoder, *, is_shared: bool
    ) -> Self:
        """The writer of Stagewise's own saves and snapshots.

        Args:
            encoder: That of the last save, which remembers what need not be computed again.
            is_shared: Whether all ranks see one folder. Of a snapshot's, only the coordinator's has the marker.
        """
        writer = cls(store)
        writer._description, writer._write_files, writer._encoder = description, write, encoder
        writer._is_shared = is_shared
        return writer

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self._store.location)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ConfigError("an atomic commit needs all ranks to report to one. Leave out use_collectives=False.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        commit.check_limits(self._store, self._description.outline(plans))
        self._save_id = commit.begin(self._store)
        known = self._encoder.known_shards
        return [
            dataclasses.replace(plan, storage_data=Destination(rank, self._save_id, known(rank)))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        destination: Destination = plan.storage_data
        known = () if destination.used else destination.known_shards
        items = [item for item in plan.items if not _is_empty_shard(item)]
        save_id = self._await_marker(destination) if self._is_shared else destination.save_id
        results = []
        for file in self._write_files(RankFiles(self._store, destination.rank, save_id, planner), items):
            report = file._replace(shards=None) if file.shards_digest in known else file
            results.append(WriteResult(MetadataIndex(file.name), file.footer.end, report))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files: list[WrittenFile] = [result.storage_data for own in results for result in own]
        try:
            if any(self._save_id not in file.name for file in files):
                raise not_shared(self._store)
            contents, stored_as = self._description.describe(metadata)
            contents.save_id, contents.world_size = self._save_id, len(results)
            index = self._encoder.encode(contents, stored_as, files)
            if index.torn_names:
                raise IncompleteCheckpointError(
                    f"the ranks together did not write {summarize_names(index.torn_names)} exactly once, so nothing "
                    "was committed. Every rank that holds a shard must take part, and all must shard a tensor in the "
                    "same way."
                )
            commit.commit(self._store, contents, index)
        except StagewiseError as error:
            self.abandon(error)
            raise
        with contextlib.suppress(StorageError):  # The save counts by now; the next one clears what is left.
            commit.tidy(self._store)
        self._description.report(metadata, index, results)

    def abandon(self, error: BaseException) -> None:
        """Delete now what a save that failed with ``error`` has written. It acts on the coordinator alone."""
        save_id, self._save_id = self._save_id, ""
        if save_id:
            commit.abandon(self._store, save_id, error)

    def _await_marker(self, destination: Destination) -> str:
        """The id of this save, once this rank sees the coordinator's marker in the folder."""
        given = destination.save_id.encode()
        if destination.used:  # Under plan caching, a planner hands back the plan of an earlier save.
            return wait_for_file(self._store, commit.MARKER, lambda found: found != given).decode()
        destination.used = True
        if destination.save_id != self._save_id:
            wait_for_file(self._store, commit.MARKER, lambda found: found == given)
        return destination.save_id


def _is_empty_shard(item: WriteItem) -> bool:
    """More ranks than rows leaves some with nothing of a tensor."""
    data = item.tensor_data
    return data is not None and not all(data.chunk.sizes) and all(data.size)
