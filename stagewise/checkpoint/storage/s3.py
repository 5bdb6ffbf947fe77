"""s3fs, set up so that a server which stops answering ends in an error within minutes."""

import asyncio
import os
from typing import Any

import fsspec
from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem

_ATTEMPTS = 3
_SLOWEST_UPLOAD = 256 << 10
"""In bytes a second."""


class BoundedS3(S3FileSystem):
    # botocore, s3fs and Store.attempt each retry, and their product would hide an outage for half an hour.
    retries = 1

    @classmethod
    def configured(cls) -> "BoundedS3":
        """A client that keeps the user's fsspec and AWS settings."""
        config = dict(fsspec.config.conf.get("s3", {}).get("config_kwargs", {}))
        if "AWS_MAX_ATTEMPTS" not in os.environ:
            config.setdefault("retries", {"mode": "standard", "total_max_attempts": _ATTEMPTS})
        return cls(config_kwargs=config, use_listings_cache=False)

    async def _call_s3(self, method: str, *arguments: Any, **options: Any) -> Any:
        """The read timeout starts only once a request is sent, so without this a stalled upload waits for ever."""
        call = super()._call_s3(method, *arguments, **options)
        if "Body" not in options:
            return await call
        read_timeout = self.config_kwargs.get("read_timeout") or self.read_timeout
        seconds = _ATTEMPTS * read_timeout + len(options["Body"]) / _SLOWEST_UPLOAD
        try:
            return await asyncio.wait_for(call, seconds)
        except TimeoutError:
            raise ConnectionError(f"the server did not take an upload within {seconds:.0f} s") from None

    call_s3 = sync_wrapper(_call_s3)
