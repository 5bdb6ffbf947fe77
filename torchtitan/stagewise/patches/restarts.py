"""Keys for this start of the ranks. torchrun's store outlives a restart, with the dead ranks' addresses in it."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from stagewise.errors import StagewiseError

_CURRENT = "stagewise/attempt"


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """Agree on a new prefix. torchrun's restart count would not do, as it differs between nodes."""
    return dist.PrefixStore(
        _open_attempt(store, world_size) if rank == 0 else _join_attempt(store, rank, timeout), store
    )


def _open_attempt(store: dist.Store, world_size: int) -> str:
    attempt = f"stagewise/{uuid.uuid4().hex}"
    store.set(_CURRENT, attempt)
    store.wait([f"{attempt}/joined/{rank}" for rank in range(1, world_size)])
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
    raise StagewiseError(
        f"not all ranks started within {timeout}. Check the others, or raise comm.init_timeout_seconds."
    )
