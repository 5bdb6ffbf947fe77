"""One node's folder of one snapshot. Each whole file has its digest beside it, so a copy can be checked by itself."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.storage import LocalStore
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX, Sink
from stagewise.errors import StorageError

FOR_SHARED = "for_shared"
"""Stands in the provenance of a snapshot that a ``save`` wrote on its way to the shared folder."""

_DIGEST_SUFFIX = ".xxh3"
_READ_BYTES = 1 << 20


class SnapshotFile(NamedTuple):
    name: str
    size: int
    digest: str


class _DigestingSink:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.digest = xxhash.xxh3_64()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.digest.update(data)
        self.size += len(data)
        self._sink.write(data)


class SnapshotFolder(LocalStore):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.written: dict[str, SnapshotFile] = {}
        """The files that this process has written, and that a load would need."""

    @contextlib.contextmanager
    def create(self, name: str, size: int | None = None) -> Iterator[Sink]:
        with super().create(name, size) as sink:
            digesting = _DigestingSink(sink)
            yield digesting
        name = name.removeprefix(TEMPORARY_PREFIX)
        if name not in (commit.MARKER, commit.METADATA):
            self.written[name] = SnapshotFile(name, digesting.size, digesting.digest.hexdigest())
            (self.path / (name + _DIGEST_SUFFIX)).write_text(self.written[name].digest)

    def intact_files(self, part: int, parts: int) -> list[SnapshotFile]:
        """Read every ``parts``-th file, from number ``part`` on, and return those that are as they were written."""
        names, intact = [], []
        with contextlib.suppress(StorageError):
            names = sorted(name.removesuffix(_DIGEST_SUFFIX) for name in self.names() if name.endswith(_DIGEST_SUFFIX))
        for name in names[part::parts]:
            with contextlib.suppress(OSError):
                found = self._read_through(name)
                if found.digest.encode() == (self.path / (name + _DIGEST_SUFFIX)).read_bytes():
                    intact.append(found)
        return intact

    def _read_through(self, name: str) -> SnapshotFile:
        digest, size = xxhash.xxh3_64(), 0
        for piece in pieces_of(self, name):
            digest.update(piece)
            size += len(piece)
        return SnapshotFile(name, size, digest.hexdigest())


def pieces_of(store: LocalStore, name: str) -> Iterator[memoryview]:
    """A file from start to end. Each piece overwrites the last."""
    offset, view = 0, memoryview(bytearray(_READ_BYTES))
    with contextlib.closing(store.open(name)) as source:
        while count := source.read_into(view, offset):
            yield view[:count]
            offset += count
