"""The storage writer with which ``dcp.save`` checksums what it writes and commits it atomically."""

import contextlib
import dataclasses
import io
import json
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import CHANGING, DataFile, data_file_name
from stagewise.checkpoint.format.index import MAX_CUT_DIMENSIONS, Box, Chunk, Contents, Entry, Shape, covers_once
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.sharded_index.encoder import EncodedIndex, IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile, written_file
from stagewise.checkpoint.format.subclasses.parts import is_wrapper
from stagewise.checkpoint.state.provenance import provenance
from stagewise.checkpoint.state.subclasses import reads_as_its_inner_tensor
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.store import Sink
from stagewise.checkpoint.storage.visibility import not_shared, wait_for_file
from stagewise.errors import ConfigError, IncompleteCheckpointError, StagewiseError, StorageError
from stagewise.names import summarize_names

_ARCHIVE_BYTES = 2048


@dataclasses.dataclass
class Destination:
    """What the coordinator tells a rank, to name its files."""

    rank: int
    save_id: str
    known_shards: tuple[str, ...]
    """The digests of the lists of shards that the coordinator has kept from this rank's last save."""
    used: bool = False


class AtomicStorageWriter(StorageWriter):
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
        self._details = as_json_data(details or {})
        self._save_id = ""
        self._encoder = IndexEncoder()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._store = open_store(checkpoint_id)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self._store.location)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ConfigError("an atomic commit needs all ranks to report to one. Leave out use_collectives=False.")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        commit.check_limits(self._store, self._outline(plans))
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
        results = []
        for file in self._write_items(destination.rank, self._await_marker(destination), items, planner):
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
            contents, stored_as = self._describe(metadata)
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
        self._report(metadata, contents, index, results)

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

    def _write_items(
        self, rank: int, save_id: str, items: Sequence[WriteItem], planner: SavePlanner
    ) -> list[WrittenFile]:
        if not items:
            return []
        return [self._write_file(rank, data_file_name(rank, CHANGING, save_id), items, planner)[0]]

    def _write_file(
        self, rank: int, name: str, items: Sequence[WriteItem], planner: SavePlanner
    ) -> tuple[WrittenFile, list[Chunk]]:
        def write() -> tuple[WrittenFile, list[Chunk]]:
            with self._store.create(name, sum(map(_size_of, items))) as sink:
                return fill_file(rank, name, items, planner, sink)

        # A retry starts the file afresh: after a failed fsync, nothing says which pages reached the disk.
        return self._store.attempt("write", name, write)

    def _outline(self, plans: Sequence[SavePlan]) -> Contents:
        """As much of the contents as shows before any data is written. A sharding that is over the limit raises."""
        entries = {}
        many_dimensions: dict[tuple[str, Shape], list[Box]] = {}
        for item in (item for plan in plans for item in plan.items):
            name, data = item.index.fqn, item.tensor_data
            if name not in entries:
                entries[name] = Entry(guess_role(name, data is not None), None, (), ())
            if data and len(data.size) > MAX_CUT_DIMENSIONS:
                box = tuple(data.chunk.offsets), tuple(data.chunk.sizes)
                many_dimensions.setdefault((name, tuple(data.size)), []).append(box)
        for (_, shape), boxes in many_dimensions.items():
            covers_once(shape, boxes)
        return Contents(entries, details={**self._details, "foreign_names": True}, world_size=len(plans))

    def _describe(self, metadata: Metadata) -> tuple[Contents, Mapping[str, str]]:
        """What the planner's metadata lists, with no chunks, and the key for each second name of a key's bytes."""
        paths, entries = _paths_of(metadata), {}
        for name, described in metadata.state_dict_metadata.items():
            path = paths.get(name, (name,))
            if isinstance(described, TensorStorageMetadata):
                dtype, shape = described.properties.dtype, tuple(described.size)
                entries[name] = Entry(guess_role(name, True), dtype, shape, (), path)
            else:
                entries[name] = Entry(guess_role(name, False), None, (), (), path)
        return Contents(entries, details={**self._details, "foreign_names": True}, provenance=provenance()), {}

    def _report(
        self, metadata: Metadata, contents: Contents, index: EncodedIndex, results: list[list[WriteResult]]
    ) -> None:
        """Complete the metadata that ``dcp.save`` returns on every rank."""
        stored = pickle.loads(index.metadata)
        metadata.storage_data, metadata.storage_meta = stored.storage_data, stored.storage_meta
        metadata.version = stored.version


def fill_file(
    rank: int, name: str, items: Sequence[WriteItem], planner: SavePlanner, sink: Sink
) -> tuple[WrittenFile, list[Chunk]]:
    """The same items always give the same bytes, whatever the file's name."""
    file, names, chunks = DataFile(name, sink), [item.index.fqn for item in items], []
    for item in items:
        data = planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            chunks.append(file.add_archive(data.getvalue()))
            continue
        offsets = tuple(item.tensor_data.chunk.offsets) if item.tensor_data else (0,) * data.ndim
        if is_wrapper(data) and not reads_as_its_inner_tensor(data):
            chunks.append(file.add_pickled_tensor(data, offsets))
        else:
            chunks.append(file.add_tensor(data, offsets))
    return written_file(rank, name, names, chunks, file.add_footer(names, chunks)), chunks


def _size_of(item: WriteItem) -> int:
    """About what it takes in a file."""
    data = item.tensor_data
    return _ARCHIVE_BYTES + (math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0)


def _is_empty_shard(item: WriteItem) -> bool:
    """More ranks than rows leaves some with nothing of a tensor."""
    data = item.tensor_data
    return data is not None and not all(data.chunk.sizes) and all(data.size)


def as_json_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """A copy for the manifest, which later changes do not reach."""
    try:
        return json.loads(json.dumps(dict(data)))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"degrees and details must be JSON data ({error}). Pass other values as extra.") from None


def _paths_of(metadata: Metadata) -> dict[str, tuple[str | int, ...]]:
    """Where each name stood in the nested state dict, which is what DCP's planners keep in ``planner_data``."""
    paths = {} if metadata.planner_data is None else metadata.planner_data
    if isinstance(paths, dict) and all(isinstance(path, tuple) for path in paths.values()):
        return paths
    raise ConfigError(
        "the planner keeps data of its own in Metadata.planner_data, which the manifest cannot hold, so nothing was "
        "committed. Save that data in the state dict."
    )
