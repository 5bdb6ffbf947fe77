"""The storage writer of a snapshot: each rank writes to its own node, and the coordinator commits on its own."""

from collections.abc import Sequence

from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.data_file import data_file_name
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.run.local_tier.folder import SnapshotFolder
from stagewise.checkpoint.run.local_tier.nodes import ReplicaWork
from stagewise.checkpoint.save.planner import AssignedShardsPlanner, AuditedWriter, write_items
from stagewise.checkpoint.save.saver import AuditedState
from stagewise.checkpoint.save.writer import Destination

_OWN_FILE, _REPLICATED_FILE = 0, 3


class SnapshotWriter(AuditedWriter):
    """``state.also_staged`` has this rank's copies of the shards in ``work.for_others``, in that order."""

    def __init__(
        self, folder: SnapshotFolder, state: AuditedState, work: ReplicaWork, contents: Contents, encoder: IndexEncoder
    ) -> None:
        super().__init__(folder, state.plan, contents, set(), None, encoder)
        self._state = state
        self._work = work
        self.on_two_nodes: set[str] = set()
        """The files that a replica on another node has written too."""

    def _await_marker(self, destination: Destination) -> str:
        """Only the coordinator's node has the marker."""
        self._store.make()
        return destination.save_id

    def _write_items(
        self, rank: int, save_id: str, items: Sequence[WriteItem], planner: SavePlanner
    ) -> list[WrittenFile]:
        groups: dict[int, list[WriteItem]] = {}
        for item in items:
            position = self._state.assignment.write[item.index.index or 0]
            groups.setdefault(_REPLICATED_FILE if position in self._work.written_twice else _OWN_FILE, []).append(item)
        files = []
        for number, group in sorted(groups.items()):
            files.append(self._write_file(rank, data_file_name(rank, number, save_id), group, planner)[0])
        self.on_two_nodes = {
            data_file_name(owner, _REPLICATED_FILE, save_id) for owner in (rank, *self._work.for_others)
        }

        copies = iter(self._state.also_staged)
        for owner, positions in self._work.for_others.items():
            shards = [next(copies) for _ in positions]
            theirs = write_items(shards)
            source = AssignedShardsPlanner(shards, theirs)
            source.set_up_planner({shard.info.name: shard.value for shard in shards})
            self._write_file(owner, data_file_name(owner, _REPLICATED_FILE, save_id), theirs, source)
        return files
