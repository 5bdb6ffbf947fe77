"""Which snapshots belong to a run as it now stands, by a small file in its shared folder.

Each launch names its snapshots with a new id and records that here. So those of another run, and those of a future that
a rollback or another launch left behind on some node, have an id that no longer counts.
"""

import contextlib
import json
import re
from typing import NamedTuple

from stagewise.checkpoint.storage import Store

LINEAGE_FILE = "stagewise-snapshots.json"  # Not hidden, so that `rm -r RUN/*` ends the run's snapshots too.

_SNAPSHOT = re.compile(r"step-([0-9]+)\.([0-9a-f]{16})")


class Lineage(NamedTuple):
    launch: str
    resumed: str | None
    """The snapshot that the launch started from. It is an earlier launch's."""
    shared_step: int
    """The newest step of the shared folder, or -1. If that is gone, someone has rolled back by hand."""
    rolled_back_to: int | None

    def snapshot_name(self, step: int) -> str:
        return f"step-{step}.{self.launch}"

    def order_of(self, name: str) -> tuple[int, bool] | None:
        """A snapshot's step and whether it is this launch's, or ``None`` if it does not belong to the run."""
        found = _SNAPSHOT.fullmatch(name)
        if not found or (found[2] != self.launch and name != self.resumed):
            return None
        return int(found[1]), found[2] == self.launch


def read_lineage(store: Store) -> Lineage | None:
    """``None`` if there is no sound record. Then no snapshot counts."""
    with contextlib.suppress(ValueError, TypeError):
        lineage = Lineage(**json.loads(store.read(LINEAGE_FILE) or b""))
        if isinstance(lineage.shared_step, int):
            return lineage
    return None


def write_lineage(store: Store, lineage: Lineage | None) -> None:
    if lineage:
        store.put(LINEAGE_FILE, json.dumps(lineage._asdict()).encode())
    elif store.size(LINEAGE_FILE) is not None:
        store.delete(LINEAGE_FILE)
        store.sync()


def is_snapshot_name(name: str) -> bool:
    return _SNAPSHOT.fullmatch(name) is not None
