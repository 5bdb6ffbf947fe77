"""The data files of a snapshot, which each rank writes to its own node."""

from collections.abc import Sequence

from torch.distributed.checkpoint.planner import WriteItem

from stagewise.checkpoint.format.data_file import CHANGING, FROZEN, FROZEN_FILES, REPLICATED, REPLICATED_FROZEN
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.run.local_tier.folder import DigestingSink, SnapshotFolder
from stagewise.checkpoint.run.local_tier.nodes import ReplicaWork
from stagewise.checkpoint.save.planner import AssignedShardsPlanner, write_items
from stagewise.checkpoint.save.rank_files import RankFiles
from stagewise.checkpoint.save.saver import AuditedState
from stagewise.checkpoint.state.shards import LocalShard


class SnapshotFiles:
    """``state.also_staged`` has this rank's copies of the shards in ``work.for_others``, in that order."""

    def __init__(self, folder: SnapshotFolder, state: AuditedState, work: ReplicaWork, links: bool) -> None:
        self._folder, self._state, self._work, self._links = folder, state, work, links
        self.on_two_nodes: set[str] = set()
        """The files that a replica on another node has written too."""

    def write(self, files: RankFiles, items: Sequence[WriteItem]) -> list[WrittenFile]:
        self._folder.make()
        groups: dict[int, list[WriteItem]] = {}
        for item in items:
            position = item.index.index or 0
            is_replicated = self._state.assignment.write[position] in self._work.written_twice
            groups.setdefault(self._file_number(self._state.to_write[position], is_replicated), []).append(item)
        written = [self._store_file(files, number, group) for number, group in sorted(groups.items())]

        copies = iter(self._state.also_staged)
        for owner, positions in self._work.for_others.items():
            shards = [next(copies) for _ in positions]
            theirs, groups = write_items(shards), {}
            source = AssignedShardsPlanner(shards, theirs)
            source.set_up_planner({shard.info.name: shard.value for shard in shards})
            for shard, item in zip(shards, theirs, strict=True):
                groups.setdefault(self._file_number(shard, is_replicated=True), []).append(item)
            for number, group in groups.items():
                self._store_file(files._replace(rank=owner, planner=source), number, group)
        return written

    def _file_number(self, shard: LocalShard, is_replicated: bool) -> int:
        if self._links and shard.item.frozen and shard.info.dtype:
            return REPLICATED_FROZEN if is_replicated else FROZEN
        return REPLICATED if is_replicated else CHANGING

    def _store_file(self, files: RankFiles, number: int, items: Sequence[WriteItem]) -> WrittenFile:
        if number in (REPLICATED, REPLICATED_FROZEN):
            self.on_two_nodes.add(files.name(number))
        if number in FROZEN_FILES:
            sink = DigestingSink(None)
            file, _ = files.fill(number, items, sink)
            if self._folder.link_from_earlier(sink.describe(file.name)):
                return file
        return files.write(number, items)[0]
