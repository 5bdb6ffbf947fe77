"""The storage writer of a snapshot: each rank writes to its own node, and the coordinator commits on its own."""

from collections.abc import Sequence

from torch.distributed.checkpoint import SavePlanner
from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.data_file import (
    CHANGING,
    FROZEN,
    FROZEN_FILES,
    REPLICATED,
    REPLICATED_FROZEN,
    data_file_name,
)
from stagewise.checkpoint.format.index import Contents
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.run.local_tier.folder import DigestingSink, SnapshotFolder
from stagewise.checkpoint.run.local_tier.nodes import ReplicaWork
from stagewise.checkpoint.save.planner import AssignedShardsPlanner, AuditedWriter, write_items
from stagewise.checkpoint.save.saver import AuditedState
from stagewise.checkpoint.save.writer import Destination, fill_file
from stagewise.checkpoint.state.shards import LocalShard


class SnapshotWriter(AuditedWriter):
    """``state.also_staged`` has this rank's copies of the shards in ``work.for_others``, in that order."""

    def __init__(
        self,
        folder: SnapshotFolder,
        state: AuditedState,
        work: ReplicaWork,
        contents: Contents,
        encoder: IndexEncoder,
        links: bool,
    ) -> None:
        super().__init__(folder, state.plan, contents, set(), None, encoder, links)
        self._folder = folder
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
            position = item.index.index or 0
            is_replicated = self._state.assignment.write[position] in self._work.written_twice
            groups.setdefault(self._file_number(self._state.to_write[position], is_replicated), []).append(item)
        files = []
        for number, group in sorted(groups.items()):
            files.append(self._store_file(rank, number, save_id, group, planner))

        copies = iter(self._state.also_staged)
        for owner, positions in self._work.for_others.items():
            shards = [next(copies) for _ in positions]
            theirs, groups = write_items(shards), {}
            source = AssignedShardsPlanner(shards, theirs)
            source.set_up_planner({shard.info.name: shard.value for shard in shards})
            for shard, item in zip(shards, theirs, strict=True):
                groups.setdefault(self._file_number(shard, is_replicated=True), []).append(item)
            for number, group in groups.items():
                self._store_file(owner, number, save_id, group, source)
        return files

    def _file_number(self, shard: LocalShard, is_replicated: bool) -> int:
        if self._links and shard.item.frozen and shard.info.dtype:
            return REPLICATED_FROZEN if is_replicated else FROZEN
        return REPLICATED if is_replicated else CHANGING

    def _store_file(
        self, rank: int, number: int, save_id: str, items: Sequence[WriteItem], planner: SavePlanner
    ) -> WrittenFile:
        name = data_file_name(rank, number, save_id)
        if number in (REPLICATED, REPLICATED_FROZEN):
            self.on_two_nodes.add(name)
        if number in FROZEN_FILES:
            sink = DigestingSink(None)
            file, _ = fill_file(rank, name, items, planner, sink)
            if self._folder.link_from_earlier(sink.describe(name)):
                return file
        return self._write_file(rank, name, items, planner)[0]
