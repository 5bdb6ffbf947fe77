"""One node's folder of one snapshot. Each whole file has its digest beside it, so a copy can be checked by itself."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from stagewise.checkpoint.format import commit
from stagewise.checkpoint.format.data_file import FROZEN_FILES, rank_and_number
from stagewise.checkpoint.storage import LocalStore
from stagewise.checkpoint.storage.local import stamp_of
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


class DigestingSink:
    """Passes the bytes on to ``sink``, if there is one."""

    def __init__(self, sink: Sink | None) -> None:
        self._sink = sink
        self.digest = xxhash.xxh3_64()
        self.size = 0

    def write(self, data: bytes | memoryview) -> None:
        self.digest.update(data)
        self.size += len(data)
        if self._sink:
            self._sink.write(data)

    def describe(self, name: str) -> SnapshotFile:
        return SnapshotFile(name, self.size, self.digest.hexdigest())


class SnapshotFolder(LocalStore):
    """``verified`` has the stamps of the files that this process has read through before it linked them."""

    def __init__(self, location: str, verified: set[tuple[int, int, int]] | None = None) -> None:
        super().__init__(location)
        self._verified = set() if verified is None else verified
        self.written: dict[str, SnapshotFile] = {}
        """The files that this process has written, and that a load would need."""

    @contextlib.contextmanager
    def create(self, name: str, size: int | None = None) -> Iterator[Sink]:
        (self.path / name).unlink(missing_ok=True)  # A damaged file that is replaced may be another snapshot's too.
        with super().create(name, size) as sink:
            digesting = DigestingSink(sink)
            yield digesting
        name = name.removeprefix(TEMPORARY_PREFIX)
        if name not in (commit.MARKER, commit.METADATA):
            self._record(digesting.describe(name))

    def link_from_earlier(self, file: SnapshotFile) -> bool:
        """Hard-link a file of frozen weights, if another snapshot on this node has the same one intact."""
        if not file.name.endswith(".distcp") or rank_and_number(file.name)[1] not in FROZEN_FILES:
            return False
        with contextlib.suppress(OSError):  # It is written instead.
            for digest in list(self.path.parent.glob(f"*/{file.name.partition('.')[0]}.*{_DIGEST_SUFFIX}")):
                earlier = digest.with_suffix("")
                if digest.read_bytes() == file.digest.encode() and self._is_intact(earlier, file.digest):
                    self.path.mkdir(exist_ok=True)
                    os.link(earlier, self.path / file.name)
                    self._record(file)
                    return True
        return False

    def intact_files(self, part: int, parts: int) -> list[SnapshotFile]:
        """Read every ``parts``-th file, from number ``part`` on, and return those that are as they were written."""
        names, intact = [], []
        with contextlib.suppress(StorageError):
            names = sorted(name.removesuffix(_DIGEST_SUFFIX) for name in self.names() if name.endswith(_DIGEST_SUFFIX))
        for name in names[part::parts]:
            with contextlib.suppress(OSError):
                found = _read_through(self, name)
                if found.digest.encode() == (self.path / (name + _DIGEST_SUFFIX)).read_bytes():
                    intact.append(found)
        return intact

    def _record(self, file: SnapshotFile) -> None:
        (self.path / (file.name + _DIGEST_SUFFIX)).write_text(file.digest)
        self.written[file.name] = file

    def _is_intact(self, path: Path, digest: str) -> bool:
        stamp = stamp_of(path)
        if stamp not in self._verified and _read_through(LocalStore(str(path.parent)), path.name).digest == digest:
            self._verified.add(stamp)
        return stamp in self._verified


def _read_through(store: LocalStore, name: str) -> SnapshotFile:
    sink = DigestingSink(None)
    for piece in pieces_of(store, name):
        sink.write(piece)
    return sink.describe(name)


def pieces_of(store: LocalStore, name: str) -> Iterator[memoryview]:
    """A file from start to end. Each piece overwrites the last."""
    offset, view = 0, memoryview(bytearray(_READ_BYTES))
    with contextlib.closing(store.open(name)) as source:
        while count := source.read_into(view, offset):
            yield view[:count]
            offset += count
