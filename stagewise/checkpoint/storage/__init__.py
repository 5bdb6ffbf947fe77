"""Folders of files, on a local disk or in an object store."""

import os

from stagewise.checkpoint.storage.local import LocalStore as LocalStore
from stagewise.checkpoint.storage.store import PathLike as PathLike
from stagewise.checkpoint.storage.store import Store as Store
from stagewise.checkpoint.storage.store import location_of


def open_store(path: PathLike | Store) -> Store:
    """The store for a path or an fsspec URL. Nothing is created or read yet."""
    if isinstance(path, Store):
        return path
    location = location_of(path).removeprefix("file://")
    if "://" not in location:
        return LocalStore(location)
    from stagewise.checkpoint.storage.remote import RemoteStore

    return RemoteStore(location)


class StoreByCheckpointId:
    """What DCP's storage readers and writers both need: a ``checkpoint_id`` takes the place of their path."""

    _store: Store

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            self._store = open_store(checkpoint_id)
