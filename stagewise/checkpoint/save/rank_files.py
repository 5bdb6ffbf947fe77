"""Writing one rank's data files of one save from a planner's items."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.data_file import DataFile, data_file_name
from stagewise.checkpoint.format.index import Chunk
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile, written_file
from stagewise.checkpoint.format.subclasses.parts import is_wrapper
from stagewise.checkpoint.state.subclasses import reads_as_its_inner_tensor
from stagewise.checkpoint.storage.store import Sink, Store

_ARCHIVE_BYTES = 2048


class RankFiles(NamedTuple):
    """A file goes by one of the numbers of ``data_file.py``."""

    store: Store
    rank: int
    save_id: str
    planner: SavePlanner

    def name(self, number: int) -> str:
        return data_file_name(self.rank, number, self.save_id)

    def write(self, number: int, items: Sequence[WriteItem]) -> tuple[WrittenFile, list[Chunk]]:
        def attempt() -> tuple[WrittenFile, list[Chunk]]:
            with self.store.create(self.name(number), sum(map(_size_of, items))) as sink:
                return self.fill(number, items, sink)

        # A retry starts the file afresh: after a failed fsync, nothing says which pages reached the disk.
        return self.store.attempt("write", self.name(number), attempt)

    def fill(self, number: int, items: Sequence[WriteItem], sink: Sink) -> tuple[WrittenFile, list[Chunk]]:
        """The same items always give the same bytes, whatever the file's name."""
        file, names, chunks = DataFile(self.name(number), sink), [item.index.fqn for item in items], []
        for item in items:
            data = self.planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                chunks.append(file.add_archive(data.getvalue()))
                continue
            offsets = tuple(item.tensor_data.chunk.offsets) if item.tensor_data else (0,) * data.ndim
            if is_wrapper(data) and not reads_as_its_inner_tensor(data):
                chunks.append(file.add_pickled_tensor(data, offsets))
            else:
                chunks.append(file.add_tensor(data, offsets))
        return written_file(self.rank, self.name(number), names, chunks, file.add_footer(names, chunks)), chunks


def _size_of(item: WriteItem) -> int:
    """About what it takes in a file."""
    data = item.tensor_data
    return _ARCHIVE_BYTES + (math.prod(data.chunk.sizes) * data.properties.dtype.itemsize if data else 0)
