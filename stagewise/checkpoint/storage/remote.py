"""A folder behind fsspec, such as a prefix in S3. Nothing here relies on rename."""

import asyncio
import contextlib
import copy
import posixpath
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar
from urllib.parse import unquote

import fsspec

from stagewise.checkpoint.storage.ranged_reads import REQUEST_BYTES, RangedSource
from stagewise.checkpoint.storage.store import REQUESTS_IN_FLIGHT, Sink, Source, Store, without_secrets
from stagewise.errors import ConfigError, OutageError, StorageError

T = TypeVar("T")

_S3_CREDENTIALS = "Give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in an AWS profile."


class RemoteStore(Store):
    is_remote = True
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

    def create(self, name: str, size: int | None = None) -> AbstractContextManager[Sink]:
        return self._fs.upload(self._path(name), size, self.backoff) if self._is_s3 else self._create_by_driver(name)

    def open(self, name: str) -> Source:
        self._fs.invalidate_cache()
        path = self._path(name)
        if not self._fs.async_impl:
            return _FileSource(self._fs.open(path, "rb", block_size=REQUEST_BYTES))

        def fetch(span: range) -> Future[bytes]:
            request = self._fs._cat_file(path, start=span.start, end=span.stop)  # fsspec's name for the coroutine.
            return asyncio.run_coroutine_threadsafe(request, self._fs.loop)

        return RangedSource(fetch, self._fs.size(path))

    def delete(self, name: str) -> None:
        self._if_present("delete", name, lambda: self._fs.rm_file(self._path(name)))

    def sync(self) -> None:
        """A deletion is durable once it is answered."""

    def make(self) -> None:
        # On S3, makedirs would create a misspelt bucket, and folders need no making.
        if "s3" not in self._fs.protocol:
            self.attempt("create", "", lambda: self._fs.makedirs(self._root, exist_ok=True))

    def remove_if_empty(self) -> None:
        is_bucket = "/" not in self._root  # gcsfs and adlfs would delete an empty bucket or container.
        if "s3" not in self._fs.protocol and not is_bucket and not self.names():
            with contextlib.suppress(OSError):
                self._fs.rmdir(self._root)

    def move_files(self, target: Self, but: str) -> None:
        self._fs.invalidate_cache()
        files = [path[len(self._root) + 1 :] for path in self.attempt("list", "", lambda: self._fs.find(self._root))]
        files = [file for file in files if file not in ("", but) and not file.endswith("/")]  # Some tools mark folders.

        def move(file: str) -> None:
            self.attempt("copy", file, lambda: self._fs.cp_file(self._path(file), target._path(file)))
            self.attempt("copy", file, lambda: _require_copied(self, target, file))
            self.delete(file)

        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT if self._fs.async_impl else 1) as pool:
            list(pool.map(move, files))

    def abort_uploads(self) -> None:
        if self._is_s3:
            with contextlib.suppress(StorageError):  # Listing them takes a permission of its own.
                self.attempt("list", "", lambda: self._fs.abort_uploads(self._root), delays=())

    @contextlib.contextmanager
    def _create_by_driver(self, name: str) -> Iterator[Sink]:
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


def _require_copied(source: Store, target: Store, file: str) -> None:
    if target.size(file) != source.size(file):  # Azure's copy returns before it is done.
        raise ConnectionError("its copy is not complete")


class _FileSource(Source):
    """For a driver with one connection, such as SFTP."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def read_into(self, view: memoryview, offset: int) -> int:
        self._file.seek(offset)
        return self._file.readinto(view)

    def close(self) -> None:
        self._file.close()
