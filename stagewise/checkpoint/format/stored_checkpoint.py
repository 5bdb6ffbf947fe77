"""A committed checkpoint, open for reading in one process: ours or any other DCP folder."""

from typing import Any, Self

import torch

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.format.index import covers_once
from stagewise.checkpoint.storage import PathLike, Store, open_store
from stagewise.errors import CorruptCheckpointError
from stagewise.names import printable


class StoredCheckpoint:
    """Opening reads no tensor. Everything that is read later is verified."""

    def __init__(self, path: PathLike | Store) -> None:
        self.store = open_store(path)
        self.contents = commit.read_contents(self.store)
        self.chunks = ChunkReader(self.store, self.contents.mirrors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.chunks.close()

    def read(self, name: str) -> Any:
        """One whole tensor on the CPU, or one value."""
        entry = self.contents.entries[name]
        if entry.dtype is None:
            return self.chunks.read_value(name, entry.chunks[0])
        self.check_coverage(name)
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        for chunk in entry.chunks:
            box = tuple(slice(low, low + size) for low, size in zip(chunk.offsets, chunk.sizes, strict=True))
            self.chunks.read_box(name, chunk, entry.dtype, (0,) * len(box), tensor[box])
        return tensor

    def check_coverage(self, name: str) -> None:
        """Refuse a tensor whose shards would leave a part of it unwritten, or that its files could not hold."""
        entry = self.contents.entries[name]
        covered = covers_once(entry.shape, ((chunk.offsets, chunk.sizes) for chunk in entry.chunks))
        if not covered or entry.nbytes > sum(chunk.length for chunk in entry.chunks):
            raise CorruptCheckpointError(f"the shards of {printable(name)} in {self.store} do not cover it once.")
