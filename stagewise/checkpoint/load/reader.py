"""The storage reader with which ``dcp.load`` verifies every byte that it reads."""

import dataclasses
import io
import logging
from collections.abc import Collection
from typing import Any

import torch
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, ReadItem, StorageReader
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from stagewise.checkpoint.format import dcp_metadata
from stagewise.checkpoint.format.box_read import BoxRead
from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.storage import PathLike, Store, StoreByCheckpointId, open_store
from stagewise.errors import ConfigError, StagewiseError
from stagewise.names import printable

logger = logging.getLogger("stagewise")


class VerifiedStorageReader(StoreByCheckpointId, StorageReader):
    """A reader for ``dcp.load``, with any planner, in place of ``FileSystemReader``.

    It opens only a committed checkpoint, and checks each block against its checksum, or against the archive's CRC if
    stock DCP wrote it. Damage is a ``CorruptCheckpointError``, which DCP wraps in a ``CheckpointException``; the state
    dict may then be half loaded. Values that are no tensors go to the planner, and DCP's default one unpickles them.

    Args:
        path: A folder or an fsspec URL.
    """

    _stored: StoredCheckpoint

    def __init__(self, path: PathLike | Store) -> None:
        self._store = open_store(path)

    def read_metadata(self) -> Metadata:  # With **kwargs, DCP would look for a rank's own.
        try:
            self._stored = StoredCheckpoint(self._store)
            return dcp_metadata.to_dcp(self._stored.contents)
        except StagewiseError as error:
            logger.error("%s", error)  # dcp.load replaces it with "metadata is None".
            raise

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """``read_metadata`` has opened the checkpoint."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        for name in {item.storage_index.fqn for item in plan.items if item.type is LoadItemType.TENSOR}:
            self._stored.check_coverage(name)
        return dataclasses.replace(plan, storage_data=self._stored.contents.save_id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if others := [rank for rank, plan in enumerate(plans) if plan.storage_data != plans[0].storage_data]:
            raise ConfigError(
                f"ranks 0 and {others[0]} opened different checkpoints (rank 0: {self._store}). "
                "Nothing was loaded. Give all ranks the same path, on storage that they share."
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        reads = self._in_file_order(plan)
        with self._stored.chunks as chunks, torch.no_grad():
            chunks.expect(self._outline(chunk, item) for chunk, item in reads)
            for chunk, item in reads:
                if item.type is LoadItemType.BYTE_IO:
                    planner.load_bytes(item, io.BytesIO(chunks.read_archive(item.storage_index.fqn, chunk)))
                    continue
                target = planner.resolve_tensor(item).detach()
                read = self._outline(chunk, item, target)
                if target.numel():
                    # We write to its memory, unseen by autograd and by whatever else watches for changes.
                    torch.autograd.graph.increment_version(target)
                    chunks.read_box(*read[:5])
                planner.commit_tensor(item, target)
        return _done()

    def _in_file_order(self, plan: LoadPlan) -> list[tuple[Chunk, ReadItem]]:
        reads = [(self._chunk(item), item) for item in plan.items]
        return sorted(reads, key=lambda read: (read[0].file, read[0].offset))

    def _outline(self, chunk: Chunk, item: ReadItem, target: torch.Tensor | None = None) -> BoxRead:
        """With no ``target``, it only says which bytes are read: a planner may allocate each tensor when asked."""
        name = item.storage_index.fqn
        entry = self._stored.contents.entries[name]
        if target is None:
            target = torch.empty(item.lengths, device="meta")
        elif entry.dtype is None or target.shape != item.lengths:
            raise ConfigError(f"the planner's tensor for {printable(name)} does not fit what is stored.")
        splits_rows = entry.shape[:1] != target.shape[:1]
        return BoxRead(name, chunk, entry.dtype or torch.uint8, tuple(item.storage_offsets), target, splits_rows)

    def _chunk(self, item: ReadItem) -> Chunk:
        index = item.storage_index
        entry, hint = self._stored.contents.entries[index.fqn], index.index or 0
        if index.offset is None or (hint < len(entry.chunks) and entry.box(hint)[0] == index.offset):
            return entry.chunks[hint]
        return entry.chunks[[offsets for offsets, _ in entry.boxes].index(index.offset)]


class SelectedTensorsReader(VerifiedStorageReader):
    """Offers only the tensors called ``names``, of a checkpoint that is open: its other entries cost a rank nothing.

    Given ``deferred``, it lists the reads there and leaves them to the caller.
    """

    def __init__(self, stored: StoredCheckpoint, names: Collection[str], deferred: list[BoxRead] | None) -> None:
        super().__init__(stored.store)
        self._stored = stored
        self._names = names
        self._deferred = deferred
        for name in names:  # Not only those with reads: a shard that lies wholly in a gap has none.
            stored.check_coverage(name)

    def read_metadata(self) -> Metadata:
        entries = self._stored.contents.entries
        return Metadata(dcp_metadata.describe((name, entries[name]) for name in self._names))

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Its planner's tensors exist already and need no commit, so all reads can be listed before the first."""
        reads = []
        for chunk, item in self._in_file_order(plan):
            target = planner.resolve_tensor(item).detach()
            if target.numel():
                reads.append(self._outline(chunk, item, target))
        torch.autograd.graph.increment_version([read.target for read in reads])
        if self._deferred is not None:
            self._deferred += reads
            return _done()
        with self._stored.chunks as chunks, torch.no_grad():
            chunks.read_boxes(reads)
        return _done()


def _done() -> Future[None]:
    done: Future[None] = Future()
    done.set_result(None)
    return done
