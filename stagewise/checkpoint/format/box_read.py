"""One read of a tensor's chunk, and the bytes of the file that it takes."""

import math
from typing import NamedTuple

import torch

from stagewise.checkpoint.format.index import BLOCK_BYTES, Chunk, Shape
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

    def file_ranges(self, is_first: bool) -> list[range]:
        """In the order in which ``ChunkReader`` reads them. ``is_first``: no read of this chunk came before."""
        chunk, wanted = self.chunk, self.byte_range
        whole, size = range(chunk.offset, chunk.offset + chunk.length), math.prod(chunk.sizes) * self.dtype.itemsize
        if chunk.payload is None:
            return [whole]
        payload = range(chunk.offset + chunk.payload, chunk.offset + chunk.payload + size)
        # Blocks are verified whole.
        blocks = payload[wanted.start - wanted.start % BLOCK_BYTES : -(-wanted.stop // BLOCK_BYTES) * BLOCK_BYTES]
        if not is_first:
            return [blocks]
        if blocks == payload and chunk.length <= REQUEST_BYTES:
            return [whole]
        return [range(whole.start, payload.start), range(payload.stop, whole.stop), blocks]
