"""The planner and storage writer with which ``dcp.save`` writes and commits an audited plan."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed.checkpoint import DefaultSavePlanner, Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stagewise.checkpoint.audit.write_plan import Plan
from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import DataFile, data_file_name
from stagewise.checkpoint.format.index import Chunk, Contents, Entry
from stagewise.checkpoint.save.frozen_weights import FrozenFile
from stagewise.checkpoint.state.shards import LocalShard
from stagewise.checkpoint.storage import LocalStore, Store
from stagewise.errors import StorageError

_VISIBILITY_SECONDS = 5.0


class AuditedPlanReplay(DefaultSavePlanner):
    """The audit has already planned the save, so DCP gathers and broadcasts nothing of size.

    Ranks report an unchanged plan, as under DCP's own plan caching, and the metadata stays on the first rank.
    """

    def __init__(self, pieces: Sequence[LocalShard]) -> None:
        super().__init__()
        self.pieces = pieces

    def create_local_plan(self) -> SavePlan:
        return SavePlan([], usable=False)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return dataclasses.replace(new_plan, planner_data=self.pieces, usable=True)


class CommittingWriter(StorageWriter):
    """Writes one save. ``plan`` and ``contents`` matter on the first rank only."""

    def __init__(self, store: Store, plan: Plan | None, contents: Contents, frozen: FrozenFile | None) -> None:
        self._store = store
        self._plan = plan
        self._contents = contents
        self.frozen = frozen

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True

    def reset(self, checkpoint_id: Any = None) -> None:
        """The folder is fixed at construction."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """A rank learns its file names from the global plan."""

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        save_id = self._contents.save_id = commit.begin(self._store)
        return [dataclasses.replace(plan, storage_data=(rank, save_id)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        rank, save_id = plan.storage_data
        if rank:
            require_shared(self._store, commit.MARKER, save_id.encode())
        pieces: Sequence[LocalShard] = plan.planner_data
        changing = [piece for piece in pieces if not _is_frozen(piece)]
        frozen = [piece for piece in pieces if _is_frozen(piece)]
        results = []
        for number, (group, write) in enumerate([(changing, self._write_file), (frozen, self._write_frozen_file)]):
            if group:
                name = data_file_name(rank, number, save_id)
                chunks = write(name, group)
                placed = [(piece.info.name, *chunk) for piece, chunk in zip(group, chunks, strict=True)]
                results.append(WriteResult(MetadataIndex(name), max(c.offset + c.length for c in chunks), placed))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._plan is None:
            raise RuntimeError("DCP's coordinator is not the rank that audited the save")
        census = self._plan.census
        chunks: dict[str, list[Chunk]] = {}
        for file in (result for own in results for result in own):
            for name, *chunk in file.storage_data:
                chunks.setdefault(census.stored_as.get(name, name), []).append(Chunk(*chunk))
        for name, holding in census.holdings.items():
            claim, stored = holding.first, tuple(chunks[census.stored_as.get(name, name)])
            self._contents.entries[name] = Entry(claim.kind.role, claim.dtype, claim.shape, stored, claim.path)
        self._contents.ties = census.ties
        commit.commit(self._store, self._contents)
        with contextlib.suppress(StorageError):  # The save counts by now; the next one clears what is left.
            commit.tidy(self._store)
        # DCP hands this object to every rank, so it carries the figures for the report.
        tensors = sum(entry.dtype is not None for entry in self._contents.entries.values())
        metadata.storage_data = tensors, tuple(sum(file.size_in_bytes for file in own) for own in results)

    def _write_file(self, name: str, pieces: Sequence[LocalShard]) -> list[Chunk]:
        def write() -> list[Chunk]:
            with self._store.create(name) as sink:
                file = DataFile(name, sink)
                return [
                    file.add_tensor(value, claim.offsets) if claim.dtype else file.add_value(claim.name, value)
                    for claim, value, _ in pieces
                ]

        # A retry starts the file afresh: after a failed fsync, nothing says which pages reached the disk.
        return self._store.attempt("write", name, write)

    def _write_frozen_file(self, name: str, pieces: Sequence[LocalShard]) -> list[Chunk]:
        if not isinstance(self._store, LocalStore):
            return self._write_file(name, pieces)
        path = self._store.path / name
        chunks = (self.frozen and self.frozen.link(path, pieces)) or self._write_file(name, pieces)
        self.frozen = self._store.attempt("read", name, lambda: FrozenFile.remember(path, pieces, chunks))
        return chunks


def require_shared(store: Store, name: str, expected: bytes) -> None:
    """Make sure that this rank sees the file that the first rank has just written."""
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while store.read(name) != expected:
        if time.monotonic() > deadline:
            raise StorageError(
                f"{store} is not the same folder here as on rank 0, so a checkpoint in it could not be loaded. "
                "Choose a file system that all ranks share, or an object store."
            )
        time.sleep(0.1)
        store.names()  # Listing makes an NFS client drop what it has cached.


def _is_frozen(piece: LocalShard) -> bool:
    return piece.item.frozen and piece.info.dtype is not None
