"""Frozen weights are written once: later steps hard-link the file, so each is still a whole folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stagewise.checkpoint.format.data_file import block_checksums
from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo


@dataclass(frozen=True)
class FrozenFile:
    """The file in which this rank last saved its frozen weights."""

    path: Path
    stamp: tuple[int, int, int]
    infos: list[ShardInfo]
    chunks: list[Chunk]

    @classmethod
    def remember(cls, path: Path, shards: Sequence[LocalShard], chunks: list[Chunk]) -> Self:
        return cls(path, _stamp(path), [shard.info for shard in shards], chunks)

    def link(self, path: Path, shards: Sequence[LocalShard]) -> list[Chunk] | None:
        """Give the file a second name and return its chunks, if it holds just ``shards`` and can be linked."""
        try:
            if [shard.info for shard in shards] != self.infos or _stamp(self.path) != self.stamp:
                return None
            # Frozen is only a hint: a moving average is frozen too. The hashes decide.
            if any(
                block_checksums(shard.value) != chunk.blocks for shard, chunk in zip(shards, self.chunks, strict=True)
            ):
                return None
            os.link(self.path, path)
        except OSError:  # The step is gone, or lies on another file system, or this one has no hard links.
            return None
        return [chunk._replace(file=path.name) for chunk in self.chunks]


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
