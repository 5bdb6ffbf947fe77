"""The storage writer with which ``dcp.save`` checksums what it writes and commits it atomically."""

import contextlib
import dataclasses
import io
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorStorageMetadata
from torch.distributed.checkpoint.planner import WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from stagewise.checkpoint.format import commit, dcp_metadata
from stagewise.checkpoint.format.data_file import DataFile, data_file_name
from stagewise.checkpoint.format.index import Chunk, Contents, Entry, covers_once
from stagewise.checkpoint.format.key_patterns import guess_role
from stagewise.checkpoint.format.subclasses.parts import is_wrapper
from stagewise.checkpoint.state.provenance import provenance
from stagewise.checkpoint.state.subclasses import reads_as_its_inner_tensor
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.checkpoint.storage.visibility import not_shared, wait_for_file
from stagewise.errors import ConfigError, IncompleteCheckpointError, StagewiseError, StorageError
from stagewise.names import summarize_names


@dataclasses.dataclass
class _Destination:
    """What the coordinator tells a rank, to name its files."""

    rank: int
    save_id: str
    used: bool = False


class WrittenFile(NamedTuple):
    """What a rank tells the coordinator of each of its files."""

    name: str
    chunks: list[tuple[Any, ...]]
    """Each FQN, followed by the fields of its ``Chunk``: plain tuples pickle several times as fast."""
    size: int
    mirror: str = ""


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
        self._save_id = commit.begin(self._store)
        return [
            dataclasses.replace(plan, storage_data=_Destination(rank, self._save_id)) for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        destination: _Destination = plan.storage_data
        files = self._write_items(destination.rank, self._await_marker(destination), plan.items, planner)
        done: Future[list[WriteResult]] = Future()
        done.set_result([WriteResult(MetadataIndex(file.name), file.size, file) for file in files])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        files: list[WrittenFile] = [result.storage_data for own in results for result in own]
        chunks: dict[str, list[Chunk]] = {}
        for file in files:
            for name, *chunk in file.chunks:
                chunks.setdefault(name, []).append(Chunk(*chunk))
        try:
            if any(self._save_id not in file.name for file in files):
                raise not_shared(self._store)
            contents = self._describe(metadata, chunks)
            contents.save_id, contents.world_size = self._save_id, len(results)
            contents.mirrors = {file.name: file.mirror for file in files if file.mirror}
            commit.commit(self._store, contents)
        except StagewiseError as error:
            self.abandon(error)
            raise
        with contextlib.suppress(StorageError):  # The save counts by now; the next one clears what is left.
            commit.tidy(self._store)
        self._report(metadata, contents, results)

    def abandon(self, error: BaseException) -> None:
        """Delete now what a save that failed with ``error`` has written. It acts on the coordinator alone."""
        save_id, self._save_id = self._save_id, ""
        if save_id:
            commit.abandon(self._store, save_id, error)

    def _await_marker(self, destination: _Destination) -> str:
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
        name = data_file_name(rank, 0, save_id)
        return [written_file(name, items, self._write_file(name, items, planner))]

    def _write_file(self, name: str, items: Sequence[WriteItem], planner: SavePlanner) -> list[Chunk]:
        def write() -> list[Chunk]:
            chunks = []
            with self._store.create(name) as sink:
                file = DataFile(name, sink)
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
            return chunks

        # A retry starts the file afresh: after a failed fsync, nothing says which pages reached the disk.
        return self._store.attempt("write", name, write)

    def _describe(self, metadata: Metadata, chunks: Mapping[str, list[Chunk]]) -> Contents:
        """What the planner's metadata lists, with where each chunk went."""
        paths = _paths_of(metadata)
        entries, torn = {}, []
        for name, described in metadata.state_dict_metadata.items():
            written, path = chunks.get(name, []), paths.get(name, (name,))
            if isinstance(described, TensorStorageMetadata):
                shape = tuple(described.size)
                # More ranks than rows leaves some with an empty shard. An empty tensor is stored once.
                written = [chunk for chunk in written if all(chunk.sizes)] or written[:1]
                whole = covers_once(shape, [(chunk.offsets, chunk.sizes) for chunk in written])
                entries[name] = Entry(guess_role(name, True), described.properties.dtype, shape, tuple(written), path)
            else:
                whole = len(written) == 1
                entries[name] = Entry(guess_role(name, False), None, (), tuple(written), path)
            if not (whole and written):
                torn.append(name)
        if torn:
            raise IncompleteCheckpointError(
                f"the ranks together did not write {summarize_names(torn)} exactly once, so nothing was committed. "
                "Every rank that holds a shard must take part, and all must shard a tensor in the same way."
            )
        return Contents(entries, details={**self._details, "foreign_names": True}, provenance=provenance())

    def _report(self, metadata: Metadata, contents: Contents, results: list[list[WriteResult]]) -> None:
        """Complete the metadata that ``dcp.save`` returns on every rank."""
        stored = dcp_metadata.to_dcp(contents)
        metadata.storage_data, metadata.storage_meta = stored.storage_data, stored.storage_meta
        metadata.version = stored.version


def written_file(name: str, items: Sequence[WriteItem], chunks: Sequence[Chunk], mirror: str = "") -> WrittenFile:
    placed = [(item.index.fqn, *chunk) for item, chunk in zip(items, chunks, strict=True)]
    return WrittenFile(name, placed, max(chunk.offset + chunk.length for chunk in chunks), mirror)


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
