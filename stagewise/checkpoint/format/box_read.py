"""One read of a tensor's chunk, and the bytes of the file that it takes."""

import math
from typing import NamedTuple

import torch

from stagewise.checkpoint.format.index import BLOCK_BYTES, Chunk, Shape
from stagewise.checkpoint.format.tensor_bytes import host_bytes, is_plain
from stagewise.checkpoint.storage.ranged_reads import REQUEST_BYTES


class BoxRead(NamedTuple):
    """``target`` is to get the part of a chunk that begins at ``start`` within it."""

    name: str
    chunk: Chunk
    dtype: torch.dtype
    start: Shape
    target: torch.Tensor
    splits_rows: bool = False
    """Whether the rank needs only some rows of the whole tensor."""

    def place(self) -> tuple[str, int, int]:
        return self.chunk.file, self.chunk.offset, self.rows.start

    @property
    def rows(self) -> range:
        return range(self.start[0], self.start[0] + len(self.target)) if self.start else range(1)

    @property
    def byte_range(self) -> range:
        """Where those rows lie in the payload."""
        row_bytes = math.prod(self.chunk.sizes[1:]) * self.dtype.itemsize
        return range(self.rows.start * row_bytes, self.rows.stop * row_bytes)

    def memory(self) -> memoryview | None:
        """The target's own bytes, if the stored rows can be read straight into them."""
        target, chunk = self.target, self.chunk
        fits = target.dtype == self.dtype and target.shape[1:] == chunk.sizes[1:]
        return host_bytes(target) if fits and chunk.payload is not None and is_plain(target) else None

    def file_ranges(self, previous: "BoxRead | None") -> list[range]:
        """What ``ChunkReader`` takes from the file, in order, if its last read of this chunk was ``previous``."""
        chunk, wanted = self.chunk, self.byte_range
        whole, size = range(chunk.offset, chunk.offset + chunk.length), math.prod(chunk.sizes) * self.dtype.itemsize
        if chunk.payload is None:
            return [whole]
        payload = range(chunk.offset + chunk.payload, chunk.offset + chunk.payload + size)
        # Blocks are verified whole. The one in which the previous read ended is still at hand.
        goes_on = previous is not None and previous.rows.stop == self.rows.start
        start = _round_up_to_block(wanted.start) if goes_on else wanted.start - wanted.start % BLOCK_BYTES
        blocks = payload[start : _round_up_to_block(wanted.stop)]
        if previous is not None:
            return [blocks]
        if blocks == payload and chunk.length <= REQUEST_BYTES:
            return [whole]
        return [range(whole.start, payload.start), range(payload.stop, whole.stop), blocks]


def _round_up_to_block(position: int) -> int:
    return -(-position // BLOCK_BYTES) * BLOCK_BYTES
