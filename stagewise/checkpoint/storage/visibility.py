"""Showing that a rank sees the same folder as the coordinator."""

import time
from collections.abc import Callable

from stagewise.checkpoint.storage.store import Store
from stagewise.errors import StorageError

_VISIBILITY_SECONDS = 5.0


def wait_for_file(store: Store, name: str, is_expected: Callable[[bytes], bool]) -> bytes:
    """The content of a file that the coordinator has just written."""
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    while (found := store.read(name)) is None or not is_expected(found):
        if time.monotonic() > deadline:
            raise not_shared(store)
        time.sleep(0.1)
        store.refresh()
    return found


def not_shared(store: Store) -> StorageError:
    return StorageError(
        f"{store} is not the same folder here as on rank 0, so a checkpoint in it could not be loaded. "
        "Choose a file system that all ranks share, or an object store."
    )
