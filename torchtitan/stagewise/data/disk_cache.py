"""The cache on disk: entries that are built once, by one process, and appear whole or not at all."""

import json
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from stagewise.errors import ConfigError

logger = logging.getLogger("stagewise.data")

_SIZES = "sizes.json"
_QUIET_WAIT_SECONDS = 30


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
        lock = FileLock(f"{self.folder}.lock")
        try:
            lock.acquire(timeout=_QUIET_WAIT_SECONDS)
        except Timeout:
            logger.info(f"Waiting for the process that is building {self.folder}")
            lock.acquire()
        try:
            if not self.is_whole():
                self._build()
        finally:
            lock.release()

    def _build(self) -> None:
        for abandoned in self.folder.parent.glob(f"{self.folder.name}.*.partial"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A name of its own keeps two builders from mixing their files where locks do not reach across nodes.
        partial = Path(f"{self.folder}.{os.urandom(4).hex()}.partial")
        partial.mkdir()
        try:
            self.write(partial)
            _seal(partial)
            if not self.is_whole():
                shutil.rmtree(self.folder, ignore_errors=True)
                partial.rename(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _seal(folder: Path) -> None:
    (folder / _SIZES).write_text(json.dumps({file.name: file.stat().st_size for file in folder.iterdir()}))
    for file in folder.iterdir():
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
