"""A folder behind fsspec, such as a prefix in S3. Nothing here relies on rename."""

import contextlib
import copy
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import unquote

import fsspec

from stagewise.checkpoint.storage.store import Sink, Source, Store, without_secrets
from stagewise.errors import ConfigError, OutageError

T = TypeVar("T")

_BLOCK_BYTES = 4 << 20
_CACHED_BLOCKS = 4
_S3_CREDENTIALS = "Give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in an AWS profile."


class RemoteStore(Store):
    _patience = 4
    _gave_up = OutageError

    def __init__(self, location: str) -> None:
        super().__init__(without_secrets(location).rstrip("/"))
        self._secrets = _secrets_in(location)
        self._is_s3 = location.startswith(("s3://", "s3a://"))
        if self._is_s3 and re.search(r"\?|^s3a?://[^/]*@|^s3a?://(?!arn:)[^/]*:", location):
            raise ConfigError(f"an S3 URL is s3://bucket/prefix, with no user, port or query. {_S3_CREDENTIALS}")
        try:
            self._fs, root = _connect_s3(location) if self._is_s3 else fsspec.core.url_to_fs(location)
        except Exception as error:  # Some drivers connect here.
            remedy = "Install s3fs." if self._is_s3 else "Check the URL, and install its fsspec driver."
            raise ConfigError(f"cannot open {self}: {self._describe(error)}. {remedy}") from None
        self._root = root.rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self._root)

    def child(self, name: str) -> Self:
        return self._at(f"{self.location}/{name}", self._path(name))

    def sibling(self, name: str) -> Self:
        if "/" not in self._root:  # A bucket has no siblings that we may write to.
            return self.child(name)
        return self._at(f"{posixpath.dirname(self.location)}/{name}", f"{posixpath.dirname(self._root)}/{name}")

    def names(self) -> list[str]:
        paths = self._if_present("list", "", lambda: self._fs.ls(self._root, detail=False)) or []
        return [posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != self._root]

    def size(self, name: str) -> int | None:
        info = self._if_present("read", name, lambda: self._fs.info(self._path(name)))
        return info["size"] if info and info["type"] == "file" else None

    def read(self, name: str) -> bytes | None:
        return self._if_present("read", name, lambda: self._fs.cat_file(self._path(name)))

    def put(self, name: str, data: bytes) -> None:
        self.attempt("write", name, lambda: self._fs.pipe_file(self._path(name), data))

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[Sink]:
        file = self._fs.open(self._path(name), "wb")
        try:
            yield file
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()  # Unfinished uploads are invisible, yet billed.
            with contextlib.suppress(Exception):
                file.closed = True  # Or its finalizer would try the upload again.
            raise

    def open(self, name: str) -> Source:
        self._fs.invalidate_cache()
        # A reader goes to a chunk's end and back, so it needs more than the usual single block of read-ahead.
        cache = {"cache_type": "blockcache", "cache_options": {"maxblocks": _CACHED_BLOCKS}} if self._is_s3 else {}
        return _RemoteSource(self._fs.open(self._path(name), "rb", block_size=_BLOCK_BYTES, **cache))

    def delete(self, name: str) -> None:
        self._if_present("delete", name, lambda: self._fs.rm_file(self._path(name)))

    def sync(self) -> None:
        """A deletion is durable once it is answered."""

    def make(self) -> None:
        # On S3, makedirs would create a misspelt bucket, and folders need no making.
        if "s3" not in self._fs.protocol:
            self.attempt("create", "", lambda: self._fs.makedirs(self._root, exist_ok=True))

    def remove_if_empty(self) -> None:
        if "s3" not in self._fs.protocol and not self.names():
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._root)

    def rename(self, name: str) -> None:
        target = self.sibling(name)
        target.make()
        self._fs.invalidate_cache()
        files = [path[len(self._root) + 1 :] for path in self.attempt("list", "", lambda: self._fs.find(self._root))]
        files = [file for file in files if file and not file.endswith("/")]  # Some tools mark folders with objects.
        for file in files:
            self.attempt("copy", file, partial(self._fs.cp_file, self._path(file), target._path(file)))
        for file in files:
            self.delete(file)
        self.remove_if_empty()

    def _is_io_error(self, error: Exception) -> bool:
        """Each driver has its own errors for a lost connection, and few of them are ``OSError``."""
        return isinstance(error, OSError) or type(error).__module__ != "builtins"

    def _remedy(self, error: Exception) -> str | None:
        if type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
            return _S3_CREDENTIALS
        if type(error).__name__ == "ParamValidationError":
            return "Check the bucket's name."
        return super()._remedy(error)

    def _if_present(self, verb: str, name: str, action: Callable[[], T]) -> T | None:
        def fresh() -> T | None:
            self._fs.invalidate_cache()  # Other ranks write here too.
            try:
                return action()
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error.__cause__):  # A misspelt bucket must not pass for a run not yet begun.
                    raise
                return None

        return self.attempt(verb, name, fresh)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _at(self, location: str, root: str) -> Self:
        other = copy.copy(self)
        other.location, other._root = location, root
        return other


def _connect_s3(url: str) -> tuple[Any, str]:
    from stagewise.checkpoint.storage.s3 import BoundedS3  # s3fs is optional.

    return BoundedS3.configured(), url.partition("://")[2]


def _secrets_in(url: str) -> tuple[str, ...]:
    """The password and the query's values, longest first. Very short ones would only garble messages."""
    found = re.findall(r"://[^\s/:@]*:(\S*)@", url) + re.findall(r"=([^&]+)", url.partition("?")[2])
    spellings = {spelling for secret in found for spelling in (secret, unquote(secret)) if len(spelling) > 3}
    return tuple(sorted(spellings, key=len, reverse=True))


class _RemoteSource:
    def __init__(self, file: Any) -> None:
        self._file = file

    def read_into(self, view: memoryview, offset: int) -> int:
        self._file.seek(offset)
        return self._file.readinto(view)

    def close(self) -> None:
        self._file.close()
