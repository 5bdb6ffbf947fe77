"""A folder on a POSIX file system."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from stagewise.checkpoint.storage.direct_io import DirectSink
from stagewise.checkpoint.storage.store import TEMPORARY_PREFIX, Sink, Source, Store
from stagewise.errors import StorageError

T = TypeVar("T")

_WRITEBACK_BYTES = 16 << 20
_SMALLEST_UNCACHED = 1 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)


class LocalStore(Store):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.path = Path(location).expanduser().absolute()

    @property
    def name(self) -> str:
        return self.path.resolve().name if self.path.name in ("", "..") else self.path.name

    @property
    def is_link(self) -> bool:
        return self.attempt("read", "", self.path.is_symlink)

    def child(self, name: str) -> Self:
        child = type(self)(os.path.join(self.location, name))
        child.path = self.path / name  # The working directory may have changed since.
        return child

    def sibling(self, name: str) -> Self:
        return type(self)(os.path.normpath(self.path / ".." / name))

    def names(self) -> list[str]:
        names = self._if_present("list", "", lambda: os.listdir(self.path))
        if names is None and (link := self.attempt("list", "", self._dangling_link)):
            raise StorageError(
                f"{link} is a symbolic link to {os.readlink(link)}, which does not exist. "
                "Mount the disk that it leads to, or remove the link."
            )
        return names or []

    def size(self, name: str) -> int | None:
        status = self._if_present("read", name, lambda: os.stat(self.path / name))
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    def read(self, name: str) -> bytes | None:
        return None if self.size(name) is None else self._if_present("read", name, (self.path / name).read_bytes)

    def put(self, name: str, data: bytes) -> None:
        temporary = self.path / (TEMPORARY_PREFIX + name)

        def replace() -> None:
            try:
                with self.create(temporary.name) as sink:
                    sink.write(data)
                os.replace(temporary, self.path / name)
            except OSError:
                with contextlib.suppress(OSError):
                    temporary.unlink()
                raise
            _sync_folder(self.path)

        self.attempt("write", name, replace)

    @contextlib.contextmanager
    def create(self, name: str, size: int | None = None) -> Iterator[Sink]:
        descriptor = os.open(self.path / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            sink = _LocalSink(descriptor)
            if self.uncached and (size or 0) >= _SMALLEST_UNCACHED:
                direct = DirectSink(descriptor, sink.write)
                yield direct
                direct.flush()
            else:
                yield sink
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def open(self, name: str) -> Source:
        return _LocalSource(os.open(self.path / name, os.O_RDONLY))

    def delete(self, name: str) -> None:
        self.attempt("delete", name, lambda: (self.path / name).unlink(missing_ok=True))

    def sync(self) -> None:
        self.attempt("write", "", lambda: _sync_folder(self.path))

    def make(self) -> None:
        missing = self.attempt("create", "", lambda: [p for p in (self.path, *self.path.parents) if not p.is_dir()])

        def make_all() -> None:
            self.path.mkdir(parents=True, exist_ok=True)
            for folder in missing:
                _sync_folder(folder.parent)

        self.attempt("create", "", make_all)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def refresh(self) -> None:
        """Opening a folder makes an NFS client ask the server. A miss is cached in any folder on the way."""
        for folder in (*reversed(self.path.parents), self.path):
            with contextlib.suppress(OSError):
                os.scandir(folder).close()

    def rename(self, name: str) -> None:
        """Move the folder to a sibling name."""
        self.attempt("rename", "", lambda: self.path.rename(self.path.with_name(name)), delays=())
        self.attempt("rename", "", lambda: _sync_folder(self.path.parent))

    def move_files(self, target: Self, but: str) -> None:
        for name in set(self.names()) - {but}:
            self.attempt("move", name, partial(shutil.move, self.path / name, target.path / name))
        target.sync()
        self.sync()

    def _dangling_link(self) -> Path | None:
        """What lies behind such a link is unknown, and must not pass for an empty folder."""
        return next((path for path in (self.path, *self.path.parents) if path.is_symlink() and not path.exists()), None)

    def _if_present(self, verb: str, name: str, action: Callable[[], T]) -> T | None:
        """Only these two errors mean that nothing is there. Any other must not pass for an empty folder."""

        def look() -> T | None:
            try:
                return action()
            except (FileNotFoundError, NotADirectoryError):
                return None

        return self.attempt(verb, name, look)


class _LocalSink:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._written = self._sent = 0

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        self._written += len(rest)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        if _sync_file_range and self._written - self._sent >= _WRITEBACK_BYTES:
            # Left alone, the disk idles until the final fsync. This only starts it early; fsync reports any error.
            start, count = ctypes.c_int64(self._sent), ctypes.c_int64(self._written - self._sent)
            _sync_file_range(self._descriptor, start, count, _SYNC_FILE_RANGE_WRITE)
            self._sent = self._written


class _LocalSource(Source):
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read_into(self, view: memoryview, offset: int) -> int:
        done = count = os.preadv(self._descriptor, [view], offset)
        while count and done < len(view):
            count = os.preadv(self._descriptor, [view[done:]], offset + done)
            done += count
        return done

    def close(self) -> None:
        os.close(self._descriptor)


def stamp_of(path: Path) -> tuple[int, int, int]:
    """It is the same for all links to a file, and changes when that is written to."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
