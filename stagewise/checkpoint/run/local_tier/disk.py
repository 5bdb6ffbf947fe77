"""The snapshots of a run that lie on this rank's node."""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import xxhash

from stagewise.checkpoint.format import commit, manifest
from stagewise.checkpoint.run.local_tier.folder import FOR_SHARED, SnapshotFolder
from stagewise.checkpoint.run.local_tier.lineage import LINEAGE_FILE, Lineage, SnapshotName, parse_name
from stagewise.checkpoint.storage import LocalStore, PathLike, open_store
from stagewise.errors import ConfigError, StagewiseError, StorageError


class Sighting(NamedTuple):
    """What one node knows of a snapshot. Only two nodes have its manifest."""

    name: SnapshotName
    is_unfinished: bool
    is_for_shared: bool


class LocalDisk:
    """Runs that are given one local folder each get their own in it, which is named after their shared folder."""

    def __init__(self, local_folder: PathLike, run_address: str) -> None:
        root = open_store(local_folder)
        if not isinstance(root, LocalStore):
            raise ConfigError(f"local_folder is {root}. Give a folder on the node's own disk, or in /dev/shm.")
        self._root = root
        self.folder = self._folder_of(run_address)
        self._verified: set[tuple[int, int, int]] = set()
        self._left_behind: dict[SnapshotName, Path] = {}

    def follow_a_move(self, lineage: Lineage | None) -> None:
        """A run that was moved keeps the snapshots that it took before. A copy of a run has none."""
        self._left_behind = {}
        if not lineage or not lineage.folder or "://" in lineage.folder:
            return
        earlier = self._folder_of(lineage.folder)
        if earlier.path != self.folder.path and not os.path.exists(os.path.join(lineage.folder, LINEAGE_FILE)):
            self._left_behind = {name: earlier.path for name in _names_in(earlier) if lineage.includes(name)}

    def snapshot(self, name: SnapshotName) -> SnapshotFolder:
        return SnapshotFolder(str(self._left_behind.get(name, self.folder.path) / str(name)), self._verified)

    def names(self) -> set[SnapshotName]:
        return {*_names_in(self.folder), *self._left_behind}

    def sightings(self) -> list[Sighting]:
        found = []
        for name in self.names():
            folder, is_unfinished, is_for_shared = self.snapshot(name), False, False
            with contextlib.suppress(StagewiseError):
                if raw := folder.read(commit.MANIFEST):
                    is_for_shared = FOR_SHARED in manifest.decode(raw, str(folder)).contents.provenance
                else:
                    is_unfinished = folder.size(commit.MARKER) is not None
            found.append(Sighting(name, is_unfinished, is_for_shared))
        return found

    def delete_all_but(self, kept: Collection[SnapshotName | None]) -> None:
        for name in self.names().difference(kept):
            folder = self.snapshot(name).path
            shutil.rmtree(folder, ignore_errors=True)
            if self._left_behind.pop(name, None):
                LocalStore(str(folder.parent)).remove_if_empty()

    def _folder_of(self, run_address: str) -> LocalStore:
        return self._root.child(f"stagewise-{xxhash.xxh3_64_hexdigest(run_address.encode(errors='surrogateescape'))}")


def _names_in(folder: LocalStore) -> list[SnapshotName]:
    with contextlib.suppress(StorageError):
        return [name for name in map(parse_name, folder.names()) if name]
    return []
