"""Reading every byte of a checkpoint once: checksums, NaN and Inf."""

import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from stagewise.checkpoint.format.chunk_reader import ChunkReader
from stagewise.checkpoint.format.index import Chunk, Contents
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.storage import LocalStore
from stagewise.errors import CorruptCheckpointError, UnsupportedCheckpointError
from stagewise.tools.progress import Meter, Progress
from stagewise.tools.tensors import SLAB_ELEMENTS

_MOST_THREADS = 8


@dataclass
class DataChecks:
    bytes_read: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    """The names whose bytes are not those that were written, each with the reader's message."""
    damaged_copies: dict[str, str] = field(default_factory=dict)
    """The same for files whose other copy has the right bytes."""
    nan: set[str] = field(default_factory=set)
    inf: set[str] = field(default_factory=set)
    unopened: set[str] = field(default_factory=set)
    """Values whose bytes are sound, but which could run code if they were loaded."""
    without_crc: set[str] = field(default_factory=set)
    """Data files from elsewhere that were written with CRCs turned off."""


def check_data(stored: StoredCheckpoint, skip: Collection[str], progress: Progress | None) -> DataChecks:
    """Check each stored chunk of the names that are not in ``skip``. Names that share bytes share the result."""
    names_of: dict[Chunk, list[str]] = {}
    for name, entry in stored.contents.entries.items():
        for chunk in entry.chunks if name not in skip else ():
            names_of.setdefault(chunk, []).append(name)
    checks = DataChecks(sum(chunk.length for chunk in names_of))
    meter = Meter(checks.bytes_read, progress)
    chunks = sorted(names_of, key=lambda chunk: (chunk.file, chunk.offset))
    pending = iter(chunks)  # Each thread takes the next one.

    def work() -> None:
        try:
            with stored.new_reader() as reader:
                for chunk in pending:
                    _check_copies(reader, stored.contents, names_of[chunk], chunk, checks)
                    meter.advance(chunk.length)
        finally:
            chunks.clear()  # After an error or Ctrl-C, the other threads stop too.

    helpers = _thread_count(stored) - 1
    with ThreadPoolExecutor(max(1, helpers)) as pool:
        others = [pool.submit(work) for _ in range(helpers)]
        work()
        for other in others:
            other.result()
    checks.without_crc = set(
        _files_without_crc(stored, {c: n[0] for c, n in names_of.items() if n[0] not in checks.damaged})
    )
    return checks


def _thread_count(stored: StoredCheckpoint) -> int:
    if not isinstance(stored.store, LocalStore):  # Not every fsspec driver may be shared by threads.
        return 1
    # A chunk from elsewhere may have to be in memory whole. Ours always pass through a small buffer.
    return min(os.cpu_count() or 1, _MOST_THREADS if stored.contents.format_version else 2)


def _check_copies(reader: ChunkReader, contents: Contents, names: list[str], chunk: Chunk, checks: DataChecks) -> None:
    files = [chunk.file, contents.mirrors[chunk.file]] if chunk.file in contents.mirrors else [chunk.file]
    damage = {}
    for file in files:
        try:
            _check(reader, names, chunk._replace(file=file), contents.entries[names[0]].dtype, checks)
        except CorruptCheckpointError as error:
            damage[file] = str(error)
    if len(damage) == len(files):
        checks.damaged.update(dict.fromkeys(names, damage[chunk.file]))
    else:
        checks.damaged_copies.update(damage)


def _check(reader: ChunkReader, names: list[str], chunk: Chunk, dtype: torch.dtype | None, checks: DataChecks) -> None:
    try:
        if dtype is None:
            reader.read_value(names[0], chunk)
            return
        for block in reader.scan(names[0], chunk, dtype):
            for slab in block.split(SLAB_ELEMENTS) if dtype.is_floating_point or dtype.is_complex else ():
                numbers = slab.float() if dtype.itemsize == 1 else slab
                # A sum is the fastest pass that NaN and Inf both survive. It can overflow, so look again.
                if not numbers.sum().isfinite():
                    checks.nan.update(names if numbers.isnan().any() else ())
                    checks.inf.update(names if numbers.isinf().any() else ())
    except (UnsupportedCheckpointError, NotImplementedError):
        checks.unopened.update(names)


def _files_without_crc(stored: StoredCheckpoint, name_of: dict[Chunk, str]) -> Iterator[str]:
    """One writer wrote all of a file, so its smallest chunk speaks for it. Safetensors have no CRCs."""
    yield from (chunk.file for chunk in name_of if chunk.checksum is None and chunk.payload is not None)
    foreign = sorted((chunk for chunk in name_of if chunk.checksum is None), key=lambda c: c.length, reverse=True)
    for file, chunk in {chunk.file: chunk for chunk in foreign}.items():
        if not stored.chunks.check_crc(name_of[chunk], chunk):
            yield file
