"""s3fs, set up for many requests at once, and so that a server which stops answering ends in an error."""

import asyncio
import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import fsspec
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.exceptions import ProfileNotFound
from botocore.session import Session
from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem

from stagewise.checkpoint.storage.store import REQUESTS_IN_FLIGHT, Backoff, Sink

_ATTEMPTS = 3
_CHECKSUMS = "request_checksum_calculation"
_SLOWEST_UPLOAD = 256 << 10
"""In bytes a second, for all of a process's parts together."""

_SMALLEST_PART = 8 << 20
_PART_IF_SIZE_UNKNOWN = 64 << 20
_MOST_PARTS = 5000
"""Half of what S3 allows."""
_BYTES_IN_FLIGHT = 192 << 20


class BoundedS3(S3FileSystem):
    # botocore, s3fs and Store.attempt each retry, and their product would hide an outage for half an hour.
    retries = 1

    @classmethod
    def configured(cls) -> "BoundedS3":
        """A client that keeps the user's fsspec and AWS settings."""
        config = dict(fsspec.config.conf.get("s3", {}).get("config_kwargs", {}))
        config.setdefault("max_pool_connections", 2 * REQUESTS_IN_FLIGHT)  # The lock's heartbeat must not queue.
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            config.setdefault("retries", {"mode": "standard", "total_max_attempts": _ATTEMPTS})
        if _CHECKSUMS in Config.OPTION_DEFAULTS and _should_omit_checksums():
            config.setdefault(_CHECKSUMS, "when_required")
        return cls(config_kwargs=config, use_listings_cache=False)

    @contextlib.contextmanager
    def upload(self, path: str, size: int | None, backoff: Callable[[], Backoff]) -> Iterator[Sink]:
        """Write an object of about ``size`` bytes. s3fs's own files send one part at a time."""
        upload = _Upload(self, path, size, backoff)
        try:
            yield upload
            upload.complete()
        except BaseException:
            with contextlib.suppress(Exception):
                upload.abort()
            raise

    def abort_uploads(self, folder: str) -> None:
        bucket, prefix, _ = self.split_path(folder)
        where = {"Bucket": bucket, "Prefix": f"{prefix}/" if prefix else "", "Delimiter": "/"}
        after: dict[str, str] = {}
        while True:
            page = self.call_s3("list_multipart_uploads", **where, **after)
            for upload in page.get("Uploads", ()):
                with contextlib.suppress(FileNotFoundError):
                    self.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )
            if not page.get("IsTruncated"):
                return
            after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    async def _call_s3(self, method: str, *arguments: Any, one_of: int = 1, **options: Any) -> Any:
        """The read timeout starts only once a request is sent, so without this a stalled upload waits for ever.

        ``one_of`` is the number of such uploads that may share the link.
        """
        call = super()._call_s3(method, *arguments, **options)
        if "Body" not in options:
            return await call
        read_timeout = self.config_kwargs.get("read_timeout") or self.read_timeout
        seconds = _ATTEMPTS * read_timeout + one_of * len(options["Body"]) / _SLOWEST_UPLOAD
        try:
            return await asyncio.wait_for(call, seconds)
        except TimeoutError:
            raise ConnectionError(f"the server did not take an upload within {seconds:.0f} s") from None

    call_s3 = sync_wrapper(_call_s3)


def _should_omit_checksums() -> bool:
    """Whether the store is not Amazon's, and the user has not chosen. Google's refuses botocore's CRC32 headers."""
    settings = fsspec.config.conf.get("s3", {})
    session = Session(profile=settings.get("profile"))
    try:
        profile = session.get_scoped_config()
    except ProfileNotFound:  # The first request reports it.
        return False
    if "AWS_REQUEST_CHECKSUM_CALCULATION" in os.environ or _CHECKSUMS in profile:
        return False
    endpoint = settings.get("endpoint_url") or settings.get("client_kwargs", {}).get("endpoint_url")
    endpoint = endpoint or ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    return bool(endpoint) and ".amazonaws.com" not in endpoint


def part_bytes(size: int | None) -> int:
    """All parts but the last have one size, which some stores require."""
    return _PART_IF_SIZE_UNKNOWN if size is None else max(_SMALLEST_PART, -(-size // _MOST_PARTS))


class _Upload:
    """A multipart upload whose parts are sent, and retried, by the client's event loop while the next is filled."""

    def __init__(self, client: BoundedS3, path: str, size: int | None, backoff: Callable[[], Backoff]) -> None:
        self._client, self._part_size, self._backoff = client, part_bytes(size), backoff
        self._most_in_flight = max(1, min(REQUESTS_IN_FLIGHT, _BYTES_IN_FLIGHT // self._part_size))
        self._side_by_side = min(self._most_in_flight, size // self._part_size + 1) if size else self._most_in_flight
        bucket, key, _ = client.split_path(path)
        self._object = {"Bucket": bucket, "Key": key}
        self._id: str | None = None
        self._pieces: list[bytes] = []
        self._filled = 0
        self._parts: list[concurrent.futures.Future[Any]] = []
        self._in_flight: set[concurrent.futures.Future[Any]] = set()

    def write(self, data: bytes | memoryview) -> None:
        rest = memoryview(data).cast("B")
        while rest:
            if self._filled == self._part_size:
                self._send_part()
            self._pieces.append(bytes(rest[: self._part_size - self._filled]))
            self._filled, rest = self._filled + len(self._pieces[-1]), rest[len(self._pieces[-1]) :]

    def complete(self) -> None:
        if self._id is None:
            self._client.call_s3("put_object", **self._object, Body=b"".join(self._pieces))
            return
        self._send_part()
        self._wait_until_at_most(0)
        parts = [{"PartNumber": number, "ETag": part.result()["ETag"]} for number, part in enumerate(self._parts, 1)]
        self._send("complete_multipart_upload", MultipartUpload={"Parts": parts}).result()

    def abort(self) -> None:
        """Unfinished uploads are invisible, yet billed."""
        for part in self._in_flight:
            part.cancel()
        if self._id is not None:
            self._client.call_s3("abort_multipart_upload", **self._object, UploadId=self._id)

    def _send_part(self) -> None:
        self._id = self._id or self._client.call_s3("create_multipart_upload", **self._object)["UploadId"]
        self._wait_until_at_most(self._most_in_flight - 1)
        body, self._pieces, self._filled = b"".join(self._pieces), [], 0
        number = len(self._parts) + 1
        self._parts.append(self._send("upload_part", one_of=self._side_by_side, PartNumber=number, Body=body))
        self._in_flight.add(self._parts[-1])

    def _send(self, method: str, **options: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._call_with_retries(method, options), self._client.loop)

    async def _call_with_retries(self, method: str, options: dict[str, Any]) -> Any:
        """A request outwaits a burst of throttling by itself, since its failure starts the whole file again."""
        backoff = self._backoff()
        while True:
            try:
                return await self._client._call_s3(method, **self._object, UploadId=self._id, **options)
            except Exception as error:
                if isinstance(error, PermissionError | FileNotFoundError) or (pause := backoff.next_pause()) is None:
                    raise
                await asyncio.sleep(pause)

    def _wait_until_at_most(self, count: int) -> None:
        while len(self._in_flight) > count:
            done, self._in_flight = concurrent.futures.wait(self._in_flight, return_when="FIRST_COMPLETED")
            for part in done:
                part.result()
