"""Restarts under plain torchrun, whose store outlives the ranks with all that they put in it."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist

from stagewise.errors import StagewiseError

_CURRENT = "stagewise/attempt"
_NCCL_FAILURE = "exception_dump"
"""NCCL's watchdog sets this key beneath every prefix when a collective fails. Any rank that finds it aborts."""


@contextlib.contextmanager
def surviving_restarts() -> Iterator[None]:
    """After a restart by torchrun, ranks would read their peers' addresses from before it, and fail to connect."""
    initialize = dist.init_process_group

    def with_fresh_store(*, backend: str, timeout: timedelta, **options: Any) -> None:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        initialize(
            backend,
            timeout=timeout,
            store=fresh_store(store, rank, size, timeout),
            rank=rank,
            world_size=size,
            **options,
        )

    with mock.patch.object(dist, "init_process_group", with_fresh_store):
        yield


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """Agree on a new prefix. torchrun's restart count would not do, as it differs between nodes."""
    return dist.PrefixStore(
        _open_attempt(store, world_size, timeout) if rank == 0 else _join_attempt(store, rank, timeout), store
    )


def _open_attempt(store: dist.Store, world_size: int, timeout: timedelta) -> str:
    attempt = f"stagewise/{uuid.uuid4().hex}"
    store.set(_CURRENT, attempt)
    try:
        store.wait([f"{attempt}/joined/{rank}" for rank in range(1, world_size)], timeout)
    except dist.DistStoreError as error:
        raise _ranks_missing(timeout) from error
    store.delete_key(_NCCL_FAILURE)  # Only now is no rank of the last attempt left to set it again.
    store.set(f"{attempt}/complete", "")
    return attempt


def _join_attempt(store: dist.Store, rank: int, timeout: timedelta) -> str:
    """An old attempt either had this rank in it already, or was never completed."""
    deadline = time.monotonic() + timeout.total_seconds()
    first_to_join: dict[str, bool] = {}
    while time.monotonic() < deadline:
        attempt = store.get(_CURRENT).decode()
        if attempt not in first_to_join:
            first_to_join[attempt] = store.add(f"{attempt}/joined/{rank}", 1) == 1
        if first_to_join[attempt] and store.check([f"{attempt}/complete"]):
            return attempt
        time.sleep(0.05)
    raise _ranks_missing(timeout)


def _ranks_missing(timeout: timedelta) -> StagewiseError:
    return StagewiseError(
        f"not all ranks started within {timeout}. Check the others, or raise comm.init_timeout_seconds."
    )
