"""Writing a data file: archives that stock DCP can read, filled straight from tensor memory."""

import io
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
import xxhash

from stagewise._torch import is_pending_collective
from stagewise.checkpoint.format.index import BLOCK_BYTES, Chunk, Shape
from stagewise.checkpoint.format.index_parts import Part
from stagewise.checkpoint.format.sharded_index.footer import encode_footer
from stagewise.checkpoint.format.tensor_bytes import host_bytes, is_dense
from stagewise.checkpoint.storage.store import Sink

CHANGING, FROZEN, FROZEN_MIRROR, REPLICATED, REPLICATED_FROZEN, REPLICATED_FROZEN_MIRROR = range(6)
"""The numbers of a rank's data files. Only a snapshot sets apart what a replica on another node writes too."""
FROZEN_FILES = FROZEN, FROZEN_MIRROR, REPLICATED_FROZEN, REPLICATED_FROZEN_MIRROR
MIRROR_OF = {FROZEN: FROZEN_MIRROR, REPLICATED_FROZEN: REPLICATED_FROZEN_MIRROR}


def data_file_name(rank: int, number: int, save_id: str) -> str:
    """The id keeps a save's files apart from those of the checkpoint that it replaces."""
    return f"__{rank}_{number}.{save_id}.distcp"


def rank_and_number(data_file: str) -> tuple[int, int]:
    """What ``data_file_name`` was given."""
    rank, number = data_file.removeprefix("__").partition(".")[0].split("_")
    return int(rank), int(number)


class DataFile:
    """Appends chunks to one file and says where each went."""

    def __init__(self, name: str, sink: Sink) -> None:
        self._name = name
        self._sink = sink
        self._values: dict[bytes, Chunk] = {}
        self.length = 0

    def add_tensor(self, tensor: torch.Tensor, offsets: Shape) -> Chunk:
        sizes = tuple(tensor.shape)
        has_parts = hasattr(tensor, "__tensor_flatten__") and not is_pending_collective(tensor)
        if not is_dense(tensor) or has_parts:  # Its elements are not all that it is.
            return self.add_pickled_tensor(tensor.detach().cpu(), offsets)
        head, tail, checksum = _frame(tensor.dtype, sizes)
        self._sink.write(head)
        digests = []
        for block in _blocks(tensor):
            digests.append(xxhash.xxh3_64_hexdigest(block))
            self._sink.write(block)  # Still in the processor's cache from hashing.
        self._sink.write(tail)
        length = len(head) + tensor.numel() * tensor.element_size() + len(tail)
        return Chunk(offsets, sizes, self._name, self._advance(length), length, checksum, len(head), "".join(digests))

    def add_pickled_tensor(self, tensor: torch.Tensor, offsets: Shape) -> Chunk:
        """A tensor subclass as stock DCP stores it, for a planner that has not taken it apart."""
        stream = io.BytesIO()
        torch.save(tensor.detach(), stream)
        return self._append(stream.getvalue())._replace(offsets=offsets, sizes=tuple(tensor.shape))

    def add_archive(self, raw: bytes) -> Chunk:
        """Add what ``torch.save`` made of a value. Equal values share their bytes."""
        if raw not in self._values:
            self._values[raw] = self._append(raw)
        return self._values[raw]

    def add_footer(self, names: Sequence[str], chunks: Sequence[Chunk]) -> Part:
        """End the file with the list of its chunks."""
        raw, footer = encode_footer(names, chunks, self.length)
        self._sink.write(raw)
        self._advance(len(raw))
        return footer

    def _append(self, raw: bytes) -> Chunk:
        self._sink.write(raw)
        return Chunk((), (), self._name, self._advance(len(raw)), len(raw), xxhash.xxh3_64_hexdigest(raw))

    def _advance(self, length: int) -> int:
        self.length += length
        return self.length - length


def block_checksums(tensor: torch.Tensor) -> str:
    """What ``Chunk.blocks`` would be if the tensor were written now."""
    return "".join(map(xxhash.xxh3_64_hexdigest, _blocks(tensor)))


def _blocks(tensor: torch.Tensor) -> Iterator[memoryview]:
    payload = host_bytes(tensor)
    return (payload[start : start + BLOCK_BYTES] for start in range(0, len(payload), BLOCK_BYTES))


@lru_cache(maxsize=1024)
def _frame(dtype: torch.dtype, sizes: Shape) -> tuple[bytes, bytes, str]:
    """The bytes that ``torch.save`` puts before and after such a tensor's own, and their checksum."""
    recorder = _FrameRecorder()
    with torch.serialization.skip_data():
        torch.save(torch.empty(sizes, dtype=dtype, device="cpu"), recorder)
    raw = recorder.getvalue()
    return raw[: recorder.gap_at], raw[recorder.gap_at :], xxhash.xxh3_64_hexdigest(raw)


class _FrameRecorder(io.BytesIO):
    """Under ``skip_data``, ``torch.save`` seeks over the payload. An empty tensor has no seek."""

    gap_at = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.gap_at = self.tell()
        return self.gap_at
