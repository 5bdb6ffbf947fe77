"""The few file operations that checkpoints need, with one policy for failures."""

import errno
import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self, TypeVar

from stagewise.errors import ConfigError, StagewiseError, StorageError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
"""A local path or an fsspec URL."""

logger = logging.getLogger("stagewise")

RETRY_DELAYS = (0.2, 1.0, 3.0)
RETRY_SECONDS = 30.0
"""No new attempt begins later than this after the first has failed."""

REQUESTS_IN_FLIGHT = 16
"""To an object store, from one process."""

TEMPORARY_PREFIX = ".stagewise-tmp-"

_SCHEMES_WITH_A_CONTAINER = ("abfs", "abfss", "az", "wasb", "wasbs", "oci")
_NO_SPACE = "Free some space, or keep fewer steps."
_NO_ACCESS = "Check the folder's permissions, or choose another folder. For a mounted bucket, give its URL."
_NO_FOLDER = "A file stands where a folder is needed: choose another path."
_NO_SUCH_CALL = (
    "A commit needs a file system that can replace a file by renaming another. "
    "If this is a mounted bucket, give the bucket's URL in its place, such as s3://bucket/run."
)
_LASTING_ERRORS = {
    errno.ENOSPC: _NO_SPACE,
    errno.EDQUOT: _NO_SPACE,
    errno.EFBIG: "The file is larger than the file system or `ulimit -f` allows.",
    errno.EACCES: _NO_ACCESS,
    errno.EPERM: _NO_ACCESS,
    errno.EROFS: _NO_ACCESS,
    errno.ENOTDIR: _NO_FOLDER,
    errno.EEXIST: _NO_FOLDER,
    errno.ENOSYS: _NO_SUCH_CALL,
    errno.ENOTSUP: _NO_SUCH_CALL,
    errno.EXDEV: _NO_SUCH_CALL,
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.ENOENT: "Check that the folder or bucket exists and that nothing else removes it.",
}
_ERRNO_OF_CLASS: dict[type, int] = {PermissionError: errno.EACCES, FileNotFoundError: errno.ENOENT}


class Sink(Protocol):
    """A file being written from start to end."""

    def write(self, data: bytes | memoryview, /) -> object: ...


class Source(Protocol):
    """A file being read at any offset."""

    def read_into(self, view: memoryview, offset: int, /) -> int:
        """Fill ``view``, unless the file ends first. Returns the number of bytes read."""

    def expect(self, ranges: Sequence[range], /) -> None:
        """These bytes will be read next, in this order. A source may begin to fetch them."""
        return

    def close(self) -> None: ...


class Backoff:
    """The pauses between the attempts at one operation."""

    def __init__(self, pauses: Sequence[float]) -> None:
        self._pauses = list(pauses)
        self._deadline: float | None = None

    def next_pause(self) -> float | None:
        """Call it after each failure. ``None`` means giving up."""
        self._deadline = self._deadline or time.monotonic() + RETRY_SECONDS
        if not self._pauses or time.monotonic() + self._pauses[0] > self._deadline:
            return None
        return self._pauses.pop(0)


class Store(ABC):
    """One folder. Passing failures are retried; the rest become a ``StorageError`` that names the file."""

    is_remote = False
    """Whether each read is a request over a network."""
    uncached = False
    """Set it to write large files past the page cache, where there is one. That spares the CPU."""
    _patience = 1
    """Multiplies the pauses between attempts."""
    _gave_up = StorageError
    _secrets: tuple[str, ...] = ()

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        """The location with no credentials in it, fit for logs and metadata."""
        return without_secrets(self.location) if "://" in self.location else self.location

    @property
    @abstractmethod
    def name(self) -> str:
        """The last part of the folder's path."""

    @property
    def is_link(self) -> bool:
        """Whether the folder is a symbolic link, and so its files are those of another place."""
        return False

    @abstractmethod
    def child(self, name: str) -> Self: ...

    @abstractmethod
    def sibling(self, name: str) -> Self: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The files and folders directly inside; none if the folder does not exist."""

    @abstractmethod
    def size(self, name: str) -> int | None:
        """A file's length, or ``None`` if there is no such file."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A whole file, or ``None`` if there is no such file."""

    @abstractmethod
    def put(self, name: str, data: bytes) -> None:
        """Write a small file durably. A reader sees all of the old content or all of the new."""

    @abstractmethod
    def create(self, name: str, size: int | None = None) -> AbstractContextManager[Sink]:
        """Write a large file of about ``size`` bytes, durable on leaving the context. Use it inside ``attempt``."""

    @abstractmethod
    def open(self, name: str) -> Source:
        """Open a file for reading. Use it inside ``attempt``."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def sync(self) -> None:
        """Make the deletions so far durable."""

    @abstractmethod
    def make(self) -> None:
        """Create the folder durably, with its parents."""

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    @abstractmethod
    def move_files(self, target: Self, but: str) -> None:
        """Move all that is in the folder, but for one file. An interruption loses nothing, nor its progress."""

    def refresh(self) -> None:  # noqa: B027
        """Drop what this host has cached of the folder, so that another host's last change shows."""

    def abort_uploads(self) -> None:  # noqa: B027
        """Free what dead processes had begun to write here, if the store keeps that out of sight."""

    def attempt(
        self,
        verb: str,
        name: str,
        action: Callable[[], T],
        delays: tuple[float, ...] | None = None,
        failure: Exception | None = None,
    ) -> T:
        """Run ``action``, again after a pause if it fails in a way that may pass.

        ``failure`` is the error of a first attempt that the caller has made itself.
        """
        backoff = self.backoff() if delays is None else Backoff(delays)
        while True:
            if failure is not None:
                self._pause_or_raise(verb, name, failure, backoff)
            try:
                return action()
            except Exception as error:
                failure = error

    def _pause_or_raise(self, verb: str, name: str, error: Exception, backoff: Backoff) -> None:
        if isinstance(error, StagewiseError) or not self._is_io_error(error):
            raise error
        what = f"cannot {verb} {self}{'/' if name else ''}{name}: {self._describe(error)}."
        cause = None if self._secrets else error  # A traceback would print the driver's own words.
        if remedy := self._remedy(error):
            raise StorageError(f"{what} {remedy}") from cause
        if (pause := backoff.next_pause()) is None:
            raise self._gave_up(f"{what} Check the storage and launch again.") from cause
        logger.warning("%s Trying again in %.1f s.", what, pause)
        time.sleep(pause)

    def backoff(self) -> Backoff:
        return Backoff([pause * self._patience for pause in RETRY_DELAYS])

    def _is_io_error(self, error: Exception) -> bool:
        return isinstance(error, OSError)

    def _remedy(self, error: Exception) -> str | None:
        """What to do about an error that will not pass by itself."""
        return _LASTING_ERRORS.get(getattr(error, "errno", None) or _ERRNO_OF_CLASS.get(type(error), 0))

    def _describe(self, error: Exception) -> str:
        text = without_secrets(str(getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"))
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text.rstrip(".")


def without_secrets(text: str) -> str:
    """Drop the user, password and query of each URL in ``text``."""
    without_users = re.sub(r"(\b\w{0,16}|)://[^\s/:@]*(:\S*|)@", _without_user, text)
    return re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", without_users)


def _without_user(found: re.Match[str]) -> str:
    """In ``abfss://container@account``, what stands in a user's place is a part of the location."""
    scheme, password = found.groups()
    return found[0] if scheme in _SCHEMES_WITH_A_CONTAINER and not password else f"{scheme}://"


def location_of(path: PathLike) -> str:
    """The text of a path or URL that a user gave."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"{path!r} is not a checkpoint path. Give a folder or a URL such as s3://bucket/run.")
    location = os.fspath(path)
    if found := re.match(r"(s3a?|gc?s|az|abfss?|hdfs|sftp|https?):/(?!/)", location):
        raise ConfigError(f"the path begins with {found[0]}, as pathlib spells {found[0]}/. Give a URL as a string.")
    return location
