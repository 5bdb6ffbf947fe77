"""Reading chunks: only the bytes that are needed, straight into their tensor, and never unverified."""

import contextlib
import io
import logging
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
import xxhash

from stagewise.checkpoint.format import values
from stagewise.checkpoint.format.box_read import BoxRead
from stagewise.checkpoint.format.index import BLOCK_BYTES, DIGEST_CHARS, Chunk, Shape
from stagewise.checkpoint.format.tensor_bytes import host_bytes, view_of_box
from stagewise.checkpoint.format.window import Window
from stagewise.checkpoint.storage.store import Source, Store
from stagewise.errors import CorruptCheckpointError, OutageError, StorageError
from stagewise.names import printable

T = TypeVar("T")

logger = logging.getLogger("stagewise")

_SLAB_BYTES = 16 << 20
_MAX_OPEN_FILES = 16


class ChunkReader:
    """Reads from one checkpoint's data files. One thread uses it at a time.

    ``read_box`` turns to a file's entry in ``mirrors`` where the file is damaged. ``scan`` does not.
    ``require_present`` is called when a file cannot be read, and raises if the whole checkpoint is gone.
    """

    def __init__(
        self, store: Store, mirrors: Mapping[str, str] | None = None, require_present: Callable[[], None] | None = None
    ) -> None:
        self._require_present = require_present
        self._store = store
        self._mirrors = mirrors or {}
        self._damaged_files: set[str] = set()
        self._open_files: dict[str, tuple[Source, int]] = {}
        self._last_block: tuple[Any, memoryview] = (None, memoryview(b""))
        self._expected: dict[str, list[range]] = {}
        self._expected_chunks: dict[tuple[str, int], BoxRead] = {}
        self._last_frame: Chunk | None = None
        self.bytes_read = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._last_frame = None
        while self._open_files:
            self._open_files.popitem()[1][0].close()

    def expect(self, reads: Iterable[BoxRead]) -> None:
        """Have a remote store fetch ahead what these reads will take, in their order."""
        if not self._store.is_remote:
            return
        self._expected, self._expected_chunks = {}, {}
        for read in reads:
            place = read.chunk.file, read.chunk.offset
            self._expected.setdefault(place[0], []).extend(read.file_ranges(self._expected_chunks.get(place)))
            self._expected_chunks[place] = read
        for file, (source, _) in self._open_files.items():
            source.expect(self._expected.get(file, ()))

    def read_boxes(self, reads: Sequence[BoxRead]) -> None:
        self.expect(reads)
        # All calls of torch come first: between two reads they would find the processor's caches flushed.
        memories = [read.memory() for read in reads]
        for read, memory in zip(reads, memories, strict=True):
            self._read_box_or_mirror(read, memory)

    def read_value(self, name: str, chunk: Chunk) -> Any:
        """A whole chunk, as the object that was saved."""
        if chunk.checksum is not None or self._store.is_remote:
            return values.decode(io.BytesIO(self.read_archive(name, chunk)), self._where(name, chunk))
        self._check_length(name, chunk)
        self.check_crc(name, chunk)
        return values.decode(self._window(name, chunk), self._where(name, chunk))

    def read_archive(self, name: str, chunk: Chunk) -> bytearray:
        """The verified bytes of a chunk that has no payload."""
        self._check_length(name, chunk)
        raw = self._read(name, chunk, 0, chunk.length)
        if chunk.checksum is not None:
            self._verify(name, chunk, raw, chunk.checksum)
        else:
            self._check_crc(name, chunk, io.BytesIO(raw))
        return raw

    def read_box(self, name: str, chunk: Chunk, dtype: torch.dtype, start: Shape, target: torch.Tensor) -> None:
        """Fill ``target`` with the part of a chunk that begins at ``start`` within it."""
        read = BoxRead(name, chunk, dtype, start, target)
        self._read_box_or_mirror(read, read.memory())

    def _read_box_or_mirror(self, read: BoxRead, memory: memoryview | None) -> None:
        try:
            self._read_box(read, memory)
        except CorruptCheckpointError as damage:
            file = read.chunk.file
            if file not in self._mirrors:
                raise
            self._read_box(read._replace(chunk=read.chunk._replace(file=self._mirrors[file])), memory)
            if file not in self._damaged_files:
                self._damaged_files.add(file)
                logger.warning("%s It was read from the file's mirror, which is intact.", damage)

    def _read_box(self, read: BoxRead, memory: memoryview | None) -> None:
        name, chunk, dtype, start, target, _ = read
        if chunk.payload is None:
            tensor = self.read_foreign_tensor(name, chunk, dtype)
            target.copy_(tensor if tensor.shape == target.shape else view_of_box(tensor, start, target.shape))
            return
        self._expect_unless_planned(read)
        self._verify_frame(name, chunk, dtype)
        row_bytes = math.prod(chunk.sizes[1:]) * dtype.itemsize
        first_byte = start[0] * row_bytes if start else 0
        if memory is not None:
            self._read_payload(name, chunk, dtype, first_byte, memory)
            return
        if not start:
            target = target.unsqueeze(0)
        rows = max(1, min(len(target), _SLAB_BYTES // max(1, row_bytes)))
        slab = torch.empty((rows, *chunk.sizes[1:]), dtype=dtype, device="cpu")
        for row in range(0, len(target), rows):
            part = slab[: len(target) - row]
            self._read_payload(name, chunk, dtype, first_byte + row * row_bytes, host_bytes(part))
            target[row : row + rows].copy_(view_of_box(part, (0, *start[1:]), (len(part), *target.shape[1:])))

    def scan(self, name: str, chunk: Chunk, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Verify a chunk of a tensor, yielding its elements in flat blocks. Each block overwrites the last."""
        if chunk.payload is None:
            yield from self._scan_foreign(name, chunk, dtype)
            return
        if self._store.is_remote:
            whole = torch.empty(chunk.sizes, device="meta")
            self._expect_unless_planned(BoxRead(name, chunk, dtype, (0,) * whole.ndim, whole))
        self._verify_frame(name, chunk, dtype)
        count, step = math.prod(chunk.sizes), BLOCK_BYTES // dtype.itemsize
        buffer = torch.empty(min(count, step), dtype=dtype, device="cpu")
        for first in range(0, count, step):
            block = buffer[: count - first]
            self._read_payload(name, chunk, dtype, first * dtype.itemsize, host_bytes(block))
            yield block

    def check_crc(self, name: str, chunk: Chunk) -> bool:
        """Check a chunk from elsewhere by the CRCs in its archive. False if it was written without any."""
        is_safetensors = chunk.payload is not None
        return not is_safetensors and self._check_crc(name, chunk, self._window(name, chunk))

    def _check_crc(self, name: str, chunk: Chunk, stream: io.BufferedIOBase) -> bool:
        try:
            with zipfile.ZipFile(stream) as archive:
                if not any(member.CRC for member in archive.infolist()):
                    return False
                stored = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
                if stored and archive.testzip() is None:
                    return True
        except (zipfile.BadZipFile, EOFError, ValueError, OSError, RuntimeError, OverflowError):
            pass
        raise CorruptCheckpointError(f"{self._where(name, chunk)} was changed: it fails its CRC.")

    def fingerprint(self, name: str, chunk: Chunk) -> object:
        """Equal for chunks from elsewhere that hold the same. Where an archive has CRCs, no tensor is read."""
        self._check_length(name, chunk)
        if chunk.payload is None:
            with contextlib.suppress(zipfile.BadZipFile, EOFError, ValueError, OSError, RuntimeError, OverflowError):
                members = zipfile.ZipFile(self._window(name, chunk)).infolist()
                if any(member.CRC for member in members):
                    # The pickle and the storages. The rest is the archive's own, such as an id.
                    return tuple((m.CRC, m.file_size) for m in members if "/data" in m.filename)
        digest = xxhash.xxh3_128()
        for start in range(0, chunk.length, _SLAB_BYTES):
            digest.update(self._read(name, chunk, start, min(_SLAB_BYTES, chunk.length - start)))
        return digest.digest()

    def _scan_foreign(self, name: str, chunk: Chunk, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """One pass through a small buffer where the archive is just the tensor's bytes in order; else a whole load."""
        self._check_length(name, chunk)
        if self._store.is_remote:  # Each of zipfile's small reads would be a request.
            yield from _elements_of(self.read_foreign_tensor(name, chunk, dtype))
            return
        try:
            with zipfile.ZipFile(self._window(name, chunk)) as archive:
                if payload := self._plain_payload(archive, name, chunk, dtype):
                    buffer = torch.empty(BLOCK_BYTES // dtype.itemsize, dtype=dtype, device="cpu")
                    with archive.open(payload) as stream:  # It checks the CRC on reaching the end.
                        while count := stream.readinto(host_bytes(buffer)):  # type: ignore[attr-defined]
                            yield buffer[: count // dtype.itemsize]
                    return
        except (zipfile.BadZipFile, EOFError, ValueError, OSError, RuntimeError, OverflowError):
            raise CorruptCheckpointError(f"{self._where(name, chunk)} was changed: it fails its CRC.") from None
        yield from _elements_of(self.read_foreign_tensor(name, chunk, dtype))

    def _plain_payload(
        self, archive: zipfile.ZipFile, name: str, chunk: Chunk, dtype: torch.dtype
    ) -> zipfile.ZipInfo | None:
        members, size = archive.infolist(), math.prod(chunk.sizes) * dtype.itemsize
        data = [member for member in members if member.filename.endswith("/data/0") and member.file_size == size]
        if len(data) != 1 or not data[0].CRC or any(member.compress_type != zipfile.ZIP_STORED for member in members):
            return None
        if b"big" in [archive.read(member) for member in members if member is not data[0]]:  # Reading checks them.
            return None
        form = values.decode(self._window(name, chunk), self._where(name, chunk), "meta")
        plain = type(form) is torch.Tensor and form.layout is torch.strided and form.is_contiguous()
        return data[0] if plain and (form.shape, form.dtype) == (chunk.sizes, dtype) else None

    def read_foreign_tensor(self, name: str, chunk: Chunk, dtype: torch.dtype) -> torch.Tensor:
        """A chunk that has no payload, and so can only be read whole."""
        tensor = self.read_value(name, chunk)
        if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != (chunk.sizes, dtype):
            raise CorruptCheckpointError(f"{self._where(name, chunk)} is not the tensor that the metadata describes.")
        return tensor.detach()

    def _expect_unless_planned(self, read: BoxRead) -> None:
        if self._store.is_remote and (read.chunk.file, read.chunk.offset) not in self._expected_chunks:
            self.expect([read])
            self._expected_chunks.clear()  # The next read may be of other rows.

    def _verify_frame(self, name: str, chunk: Chunk, dtype: torch.dtype) -> None:
        """We never parse the archive around a payload, but stock DCP does, so damage to it counts."""
        if self._last_frame == chunk:
            return
        self._check_length(name, chunk)
        head = chunk.payload or 0
        tail = head + math.prod(chunk.sizes) * dtype.itemsize
        if not 0 <= head <= tail <= chunk.length:
            raise CorruptCheckpointError(f"{self._where(name, chunk)} is too short for its shape.")
        frame = self._read(name, chunk, 0, head) + self._read(name, chunk, tail, chunk.length - tail)
        self._verify(name, chunk, frame, chunk.checksum)
        self._last_frame = chunk

    def _read_payload(self, name: str, chunk: Chunk, dtype: torch.dtype, start: int, view: memoryview) -> None:
        end, total = start + len(view), math.prod(chunk.sizes) * dtype.itemsize
        position = start
        while position < end:
            low = position - position % BLOCK_BYTES
            high = min(low + BLOCK_BYTES, total)
            if low == position and high <= end:
                stop = end if end == total else end - end % BLOCK_BYTES
                self._read_blocks(name, chunk, low, view[position - start : stop - start])
            else:  # A block is verified whole, so one that is needed in part goes through a buffer.
                if self._last_block[0] != (chunk.file, chunk.offset, low):
                    block = memoryview(bytearray(high - low))
                    self._read_blocks(name, chunk, low, block)
                    self._last_block = (chunk.file, chunk.offset, low), block
                stop = min(high, end)
                view[position - start : stop - start] = self._last_block[1][position - low : stop - low]
            position = stop

    def _read_blocks(self, name: str, chunk: Chunk, low: int, view: memoryview) -> None:
        """Fill ``view`` with whole blocks, and hash each while it is in the processor's cache."""
        first_byte, digest = (chunk.payload or 0) + low, low // BLOCK_BYTES * DIGEST_CHARS
        for done in range(0, len(view), BLOCK_BYTES):
            block = view[done : done + BLOCK_BYTES]
            self._fill(name, chunk, first_byte + done, block)
            self._verify(name, chunk, block, chunk.blocks[digest : digest + DIGEST_CHARS])
            digest += DIGEST_CHARS

    def _verify(self, name: str, chunk: Chunk, data: bytearray | memoryview, checksum: str | None) -> None:
        if chunk.checksum is not None and xxhash.xxh3_64_hexdigest(data) != checksum:
            raise CorruptCheckpointError(f"{self._where(name, chunk)} was changed: it fails its checksum.")

    def _check_length(self, name: str, chunk: Chunk) -> None:
        _, length = self._open_files.get(chunk.file) or self._attempt(chunk.file, lambda: self._open(chunk.file))
        if not 0 <= chunk.offset <= chunk.offset + chunk.length <= length:
            raise CorruptCheckpointError(f"{self._where(name, chunk)} is cut short: the file ends at byte {length}.")

    def _read(self, name: str, chunk: Chunk, start: int, length: int) -> bytearray:
        raw = bytearray(length)
        self._fill(name, chunk, start, memoryview(raw))
        return raw

    def _fill(self, name: str, chunk: Chunk, start: int, view: memoryview) -> None:
        """It runs for every block, so a read that succeeds at once takes as few calls as can be."""
        offset = chunk.offset + start
        try:
            source, _ = self._open_files.get(chunk.file) or self._open(chunk.file)
            count = source.read_into(view, offset)
        except Exception as error:
            self.close()  # The next attempt needs a fresh handle, as after a stale NFS one.
            count = self._attempt(chunk.file, lambda: self._read_again(chunk.file, view, offset), error)
        if count != len(view):
            raise CorruptCheckpointError(f"{self._where(name, chunk)} is cut short.")
        self.bytes_read += count

    def _read_again(self, file: str, view: memoryview, offset: int) -> int:
        self.close()
        return self._open(file)[0].read_into(view, offset)

    def _attempt(self, file: str, read: Callable[[], T], failure: Exception | None = None) -> T:
        try:
            return self._store.attempt("read", file, read, failure=failure)
        except (CorruptCheckpointError, StorageError) as error:
            if self._require_present and not isinstance(error, OutageError):
                self._require_present()
            raise

    def _open(self, file: str) -> tuple[Source, int]:
        if file not in self._open_files:
            length = self._store.size(file)
            if length is None:
                raise CorruptCheckpointError(f"{self._store}/{printable(file)} is missing.")
            if len(self._open_files) >= _MAX_OPEN_FILES:
                self.close()
            self._open_files[file] = self._store.open(file), length
            self._open_files[file][0].expect(self._expected.get(file, ()))
        return self._open_files[file]

    def _window(self, name: str, chunk: Chunk) -> io.BufferedReader:
        return io.BufferedReader(Window(chunk.length, lambda start, view: self._fill(name, chunk, start, view)))

    def _where(self, name: str, chunk: Chunk) -> str:
        return printable(f"{name} in {self._store}/{chunk.file}")


def _elements_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):  # A subclass is verified by now, and has no plain elements.
        yield tensor.reshape(-1)
