"""The cache on disk: entries that are built once, by one process, and appear whole or not at all."""

import contextlib
import errno
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import xxhash
from filelock import BaseFileLock, FileLock, Timeout

from stagewise.errors import ConfigError

logger = logging.getLogger("stagewise.data")

_SIZES = "sizes.json"
_QUIET_WAIT_SECONDS = 30
_ABANDONED_AFTER_SECONDS = 24 * 3600
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # 524 is the kernel's own ENOTSUPP.


def digest(*parts: object) -> str:
    """A short name for plain data, the same in every process."""
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def cache_root(configured: str) -> Path:
    """The folder that ``training.cache_folder`` names, or else ours in the user's cache folder."""
    if configured:
        return Path(configured).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stagewise"


@dataclass(frozen=True)
class CacheEntry:
    """A folder in the cache, and the function that writes its files into an empty folder."""

    folder: Path
    write: Callable[[Path], None]

    def is_whole(self) -> bool:
        """Whether every file is there at its full size. Scratch file systems purge old files one by one."""
        try:
            sizes = json.loads((self.folder / _SIZES).read_bytes())
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def fill(self) -> Path:
        """Return the folder, after building it or waiting for the process that does."""
        if self.is_whole():
            return self.folder
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self._build_under_lock()
        except OSError as error:
            raise ConfigError(
                f"Cannot write the cache {self.folder}: {error.strerror or error}. "
                "Choose another place with --training.cache_folder."
            ) from error
        return self.folder

    def _build_under_lock(self) -> None:
        lock = FileLock(f"{self.folder}.lock", fallback_to_soft=False)  # A soft lock would outlive a killed job.
        try:
            _acquire(lock, self.folder)
            if not self.is_whole():
                self._remove_abandoned_builds(lock.is_locked)
                self._build()
        finally:
            lock.release()

    def _remove_abandoned_builds(self, locked: bool) -> None:
        """A lock may reach no further than this node, so another node's build counts as live until it falls silent."""
        for build in self.folder.parent.glob(f"{self.folder.name}.*.partial"):
            of_this_node = build.name.rsplit(".", 2)[0] == self._build_prefix()
            with contextlib.suppress(OSError):  # Its builder may finish at any moment.
                last_write = max(path.stat().st_mtime for path in (build, *build.iterdir()))
                if (locked and of_this_node) or time.time() - last_write > _ABANDONED_AFTER_SECONDS:
                    shutil.rmtree(build)

    def _build_prefix(self) -> str:
        return f"{self.folder.name}.{socket.gethostname()}"

    def _build(self) -> None:
        # A name of its own keeps two builders from mixing their files where locks do not reach across nodes.
        partial = self.folder.with_name(f"{self._build_prefix()}.{os.urandom(4).hex()}.partial")
        partial.mkdir()
        try:
            if self.folder.exists() and not self.is_whole():
                shutil.rmtree(self.folder, ignore_errors=True)
            self.write(partial)
            _seal(partial)
            try:
                partial.rename(self.folder)
            except OSError:
                if not self.is_whole():  # Otherwise another builder was faster.
                    raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _acquire(lock: BaseFileLock, folder: Path) -> None:
    """The lock only spares work. Where the file system has none, as some NFS and Lustre mounts, go on without it."""
    try:
        lock.acquire(timeout=_QUIET_WAIT_SECONDS)
    except Timeout:
        logger.info(f"Waiting for the process that is building {folder}")
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise


def _seal(folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    (folder / _SIZES).write_text(json.dumps({str(file.relative_to(folder)): file.stat().st_size for file in files}))
    for file in (*files, folder / _SIZES):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
