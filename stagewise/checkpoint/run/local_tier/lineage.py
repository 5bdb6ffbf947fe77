"""Which snapshots belong to a run as it now stands, by a small file in its shared folder.

Each launch names its snapshots with a new id, and records that id here once it has committed something. From then on,
the snapshots that earlier launches left on some node no longer count. Until then, the launch has changed nothing.
"""

import contextlib
import json
import logging
import re
import threading
from typing import Any, NamedTuple

import xxhash

from stagewise.checkpoint.run.locked_folder import LockedFolder
from stagewise.checkpoint.run.step_folders import RunFolder, address_of
from stagewise.errors import CorruptCheckpointError

logger = logging.getLogger("stagewise")

LINEAGE_FILE = "stagewise-snapshots.json"  # Not hidden, so that `rm -r RUN/*` ends the run's snapshots too.
_COPY = ".stagewise-snapshots.copy"

_SNAPSHOT = re.compile(r"step-([0-9]+)\.([0-9a-f]{16})(?:\.([0-9]+))?")


class SnapshotName(NamedTuple):
    step: int
    launch: str
    repeat: int = 0
    """How often the launch has begun a snapshot of this step before."""

    def __str__(self) -> str:
        return f"step-{self.step}.{self.launch}{f'.{self.repeat}' if self.repeat else ''}"


def parse_name(name: str) -> SnapshotName | None:
    found = _SNAPSHOT.fullmatch(name)
    return SnapshotName(int(found[1]), found[2], int(found[3] or 0)) if found else None


class Lineage(NamedTuple):
    launch: str
    resumed: str | None
    """The snapshot that the launch started from. It is an earlier launch's."""
    shared_step: int
    """The newest step of the shared folder, or -1. If that is gone, someone has rolled back by hand."""
    rolled_back_to: int | None
    folder: str | None = None
    """Where the run lay. The name of its local folder follows from that."""

    def includes(self, name: SnapshotName) -> bool:
        return name.launch == self.launch or str(name) == self.resumed


class LineageFile:
    """The coordinator's. Both the thread of a snapshot and that of a shared save may call it."""

    def __init__(self, run: RunFolder, lock: LockedFolder) -> None:
        self._run, self._lock = run, lock
        self._writing = threading.Lock()
        self._current: Lineage | None = None

    def read(self) -> Lineage | None:
        """``None`` if there is no record, or if the shared folder has gone another way since."""
        self._current = None
        store = self._run.store
        if (raw := store.read(LINEAGE_FILE)) is None:
            return None
        lineage = _decode(raw) or _decode(store.read(_COPY) or b"")
        if lineage is None:
            raise CorruptCheckpointError(f"{store}/{LINEAGE_FILE} was changed or cut short.")
        newest = self._newest_shared()
        if newest < lineage.shared_step:
            logger.warning("Step %d is gone from %s, so no snapshot counts.", lineage.shared_step, store)
        elif newest == lineage.shared_step or self._is_by(lineage):
            self._current = lineage
        return self._current

    def claim(self, launch: str, resumed: str | None, rolled_back_to: int | None, shared_step: int | None) -> None:
        """The launch has committed a snapshot or, if it is given, ``shared_step``."""
        with self._writing:
            if shared_step is None and self._current and self._current.launch == launch:
                return
            newest = self._newest_shared() if shared_step is None else shared_step
            self._write(Lineage(launch, resumed, newest, rolled_back_to, address_of(self._run.store)))

    def move_to(self, shared_step: int) -> None:
        """The same snapshots count, but the shared folder's newest step is, or is about to be, this one."""
        with self._writing:
            if self._current and self._current.shared_step != shared_step:
                self._write(self._current._replace(shared_step=shared_step))

    def delete(self) -> None:
        """From now on no snapshot counts."""
        store = self._run.store
        with self._writing:
            self._current = None
            if store.size(LINEAGE_FILE) is not None:
                self._lock.before_write()
                store.delete(LINEAGE_FILE)
                store.delete(_COPY)
                store.sync()

    def _write(self, lineage: Lineage) -> None:
        fields = lineage._asdict()
        self._lock.before_write()
        for name in (_COPY, LINEAGE_FILE):
            self._run.store.put(name, json.dumps({**fields, "checksum": _checksum(fields)}).encode())
        self._current = lineage

    def _is_by(self, lineage: Lineage) -> bool:
        """Whether the newest shared step is of this lineage. A job may die between its commit and the record of it."""
        resumed = parse_name(lineage.resumed or "")
        return self._run.newest_provenance().get("launch") in (lineage.launch, resumed and resumed.launch, None)

    def _newest_shared(self) -> int:
        return max(self._run.steps(), default=-1)


def _checksum(fields: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())


def _decode(raw: bytes) -> Lineage | None:
    """The first release with snapshots wrote neither a checksum nor a folder."""
    with contextlib.suppress(ValueError, TypeError, AttributeError):
        fields = json.loads(raw)
        checksum = fields.pop("checksum", None)
        lineage = Lineage(**fields)
        if isinstance(lineage.shared_step, int) and checksum == (_checksum(fields) if lineage.folder else None):
            return lineage
    return None
