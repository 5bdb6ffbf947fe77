"""A committed checkpoint, open for reading in one process: ours or any other DCP folder."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import torch

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.format.folder_names import step_number
from stagewise.checkpoint.format.index import Box, Entry, Shape, covers_once
from stagewise.checkpoint.format.other_writers import HF_SHARD
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import (
    CheckpointNotFoundError,
    CheckpointRemovedError,
    CorruptCheckpointError,
    OutageError,
    StorageError,
    UnsupportedCheckpointError,
)
from stagewise.names import printable


class StoredCheckpoint:
    """Opening reads no tensor. Everything that is read later is verified."""

    def __init__(self, path: PathLike | Store) -> None:
        self.store = open_store(path)
        self._covered: dict[tuple[Shape, int], Sequence[Box]] = {}
        self.contents, self.index, self._metadata_checksum = _open(self.store, self.require_present)
        self.chunks = self.new_reader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.chunks.close()

    def new_reader(self) -> ChunkReader:
        """A reader for one more thread."""
        return ChunkReader(self.store, self.contents.mirrors, self.require_present)

    def require_present(self) -> None:
        """Raise ``CheckpointRemovedError`` if the checkpoint that was opened is no longer the folder's.

        Retention deletes the index first, so a data file that is missing while the index stands was really lost.
        """
        if self.contents.format_version is None:
            present = any(name.endswith(commit.METADATA) or HF_SHARD.fullmatch(name) for name in self.store.names())
        else:
            save_id = commit.own_save_id(self.store)
            present = save_id == self.contents.save_id if save_id else self.store.size(commit.MANIFEST) is not None
        if not present:
            raise _removed(self.store) from None

    def step(self) -> int | None:
        """The step that it records or, failing that, that its folder is named for."""
        step = self.contents.details.get("step")
        if step is None and (entry := self.contents.entries.get("step")) and entry.dtype is None:
            with contextlib.suppress(CorruptCheckpointError, UnsupportedCheckpointError):
                step = self.read("step")
        if isinstance(step, int):
            return step
        found = re.match(r"step[-_]([0-9]{1,18})", self.store.name)
        return int(found[1]) if found else None

    def read(self, name: str) -> Any:
        """One whole tensor on the CPU, or one value."""
        entry = self.contents.entries[name]
        if entry.dtype is None:
            return self.chunks.read_value(name, entry.chunks[0])
        self.check_coverage(name)
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        for chunk in entry.chunks:
            self.chunks.read_box(name, chunk, entry.dtype, (0,) * tensor.ndim, view_of_box(tensor, *chunk[:2]))
        return tensor

    def check_coverage(self, name: str) -> None:
        """Refuse a tensor whose shards would leave a part of it unwritten, or that its files could not hold."""
        entry = self.contents.entries[name]
        boxes = entry.boxes
        covered = (entry.shape, id(boxes)) in self._covered or covers_once(entry.shape, boxes)
        if not covered or not self._has_room(entry):
            raise CorruptCheckpointError(f"the shards of {printable(name)} in {self.store} do not cover it once.")
        if self.index:  # There, tensors that are sharded alike share their boxes.
            self._covered[entry.shape, id(boxes)] = boxes

    def check_metadata(self) -> None:
        """Check the ``.metadata`` that stock DCP would read. Opening a checkpoint of format 2 does not look at it."""
        try:
            if self.index:
                commit.check_metadata(self.store, self._metadata_checksum)
        except (CorruptCheckpointError, StorageError):
            self.require_present()
            raise

    def _has_room(self, entry: Entry) -> bool:
        if self.index and entry.nbytes <= self._data_bytes:  # Each chunk's length would take its file's footer.
            return True
        room = sum(chunk.length for chunk in entry.chunks)
        if entry.dtype and any(chunk.payload is None for chunk in entry.chunks):
            room *= 8 * entry.dtype.itemsize  # A pickled tensor subclass may spend a single bit on an element.
        return entry.nbytes <= room

    @cached_property
    def _data_bytes(self) -> int:
        return sum(self.contents.file_lengths().values())


def _open(store: Store, require_present: Callable[[], None]) -> commit.Committed:
    """The index is several files. If they do not agree, that is damage only in a folder that stands still."""
    listing = None
    while True:
        try:
            return commit.read_committed(store, require_present)
        except CheckpointNotFoundError:
            if listing is None:
                raise
            raise _removed(store) from None
        except CorruptCheckpointError:
            before, listing = listing, set(store.names())
            if before is not None and before <= listing:
                raise
        except StorageError as error:  # The index file may have gone between looking for it and opening it.
            if listing is not None or isinstance(error, OutageError) or store.size(commit.MANIFEST) is not None:
                raise
            listing = set(store.names())


def _removed(store: Store) -> CheckpointRemovedError:
    step = step_number(store.name)
    what = "The checkpoint" if step is None else f"Step {step}"
    return CheckpointRemovedError(
        f"{what} was removed while it was read ({store}). If a running job's retention deleted it, take a newer "
        "step, or have the job keep more."
    )
