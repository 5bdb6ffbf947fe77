"""The planner and the writer for a save that the audit has already planned."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from stagewise.checkpoint.audit.holders import HolderIndex
from stagewise.checkpoint.audit.write_plan import WritePlan
from stagewise.checkpoint.format import values
from stagewise.checkpoint.format.data_file import FROZEN, FROZEN_MIRROR, data_file_name
from stagewise.checkpoint.format.index import Chunk, Contents, Entry
from stagewise.checkpoint.format.sharded_index.encoder import EncodedIndex, IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile
from stagewise.checkpoint.format.state_dict import flatten
from stagewise.checkpoint.save.frozen_weights import FrozenFile, identical_copies, link_copies, may_share_files
from stagewise.checkpoint.save.writer import AtomicStorageWriter, fill_file
from stagewise.checkpoint.state.shards import LocalShard
from stagewise.checkpoint.storage import LocalStore, Store


def write_items(shards: Sequence[LocalShard]) -> list[WriteItem]:
    """The shards in DCP's terms. Each item's ``index.index`` is its position among them."""
    items = []
    for position, (info, _, _) in enumerate(shards):
        if info.dtype is None:
            items.append(WriteItem(MetadataIndex(info.name, None, position), WriteItemType.BYTE_IO))
            continue
        chunk = ChunkStorageMetadata(torch.Size(info.offsets), torch.Size(info.sizes))
        data = TensorWriteData(chunk, TensorProperties(info.dtype), torch.Size(info.shape))
        kind = WriteItemType.TENSOR if info.sizes == info.shape else WriteItemType.SHARD
        items.append(WriteItem(MetadataIndex(info.name, info.offsets, position), kind, tensor_data=data))
    return items


class AssignedShardsPlanner(SavePlanner):
    """Writes the shards that the audit assigned to this rank, so DCP gathers and broadcasts nothing of size.

    Ranks report an unchanged plan, as under DCP's own plan caching, and the index stays on the coordinator.
    """

    def __init__(self, shards: Sequence[LocalShard], items: list[WriteItem]) -> None:
        self._shards = shards
        self._items = items
        self._by_name: dict[str, Any] = {}

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        self._by_name = flatten(state_dict)

    def create_local_plan(self) -> SavePlan:
        return SavePlan([], usable=False)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return dataclasses.replace(new_plan, items=self._items, usable=True)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        index = write_item.index
        if write_item.type is WriteItemType.SHARD:  # In a background save, the state dict's DTensor has moved on.
            return self._shards[index.index or 0].value
        value = self._by_name[index.fqn]
        if write_item.type is WriteItemType.TENSOR or isinstance(value, io.BytesIO):
            return value
        return io.BytesIO(values.encode(index.fqn, value))


class AuditedWriter(AtomicStorageWriter):
    """Takes the index from the audit, and keeps frozen weights in a file of their own.

    Args:
        plan: The audit's, on the coordinator.
        contents: What to record besides the entries.
        frozen_names: The tensors that are likely to be as they were in ``frozen``, the last save's file.
        encoder: That of the last save, which remembers what need not be computed again.
        links: Whether to hard-link that file from other steps of the run.
    """

    def __init__(
        self,
        store: Store,
        plan: WritePlan | None,
        contents: Contents,
        frozen_names: set[str],
        frozen: FrozenFile | None,
        encoder: IndexEncoder,
        links: bool = False,
    ) -> None:
        super().__init__(store)
        self._plan = plan
        self._contents = contents
        self._frozen_names = frozen_names
        self.frozen = frozen
        self._encoder = encoder
        self._links = links

    def _write_items(
        self, rank: int, save_id: str, items: Sequence[WriteItem], planner: SavePlanner
    ) -> list[WrittenFile]:
        store = self._store
        frozen = [item for item in items if item.index.fqn in self._frozen_names]
        changing = [item for item in items if item.index.fqn not in self._frozen_names]
        files = super()._write_items(rank, save_id, changing, planner)
        if not frozen:
            return files
        name, mirror = data_file_name(rank, FROZEN, save_id), data_file_name(rank, FROZEN_MIRROR, save_id)
        if not (self._links and isinstance(store, LocalStore) and may_share_files(store)):
            return [*files, self._write_file(rank, name, frozen, planner)[0]]

        earlier = self.frozen
        if earlier and (copies := earlier.untouched_copies(store)):
            copies = copies if earlier.holds(frozen, planner) else []
            known: tuple[WrittenFile, list[Chunk]] | None = earlier.written._replace(name=name), earlier.chunks
        else:
            copies, known = identical_copies(store, rank, partial(fill_file, rank, name, frozen, planner))
        linked = link_copies(copies, store.path / name, store.path / mirror)
        file, chunks = known if known and store.path / name in linked else self._write_file(rank, name, frozen, planner)
        paths = [store.path / name, *linked[:1]]
        self.frozen = store.attempt("read", name, lambda: FrozenFile(paths, frozen, file, chunks))
        return [*files, file._replace(mirror=mirror if linked else "")]

    def _outline(self, plans: Sequence[SavePlan]) -> Contents:
        entries = {}
        for name, key in self._index.keys.items():
            info = key.first
            entries[name] = Entry(info.kind.role, info.dtype, info.shape, (), info.path)
        ties = self._index.ties
        self._contents = dataclasses.replace(self._contents, entries=entries, ties=ties, world_size=len(plans))
        return self._contents

    def _describe(self, metadata: Metadata) -> tuple[Contents, Mapping[str, str]]:
        return self._contents, self._index.stored_as

    @property
    def _index(self) -> HolderIndex:
        if self._plan is None:
            raise RuntimeError("DCP's coordinator is not the rank that audited the save")
        return self._plan.index

    def _report(
        self, metadata: Metadata, contents: Contents, index: EncodedIndex, results: list[list[WriteResult]]
    ) -> None:
        """DCP hands the metadata to every rank, so it carries the figures for the report and no index."""
        tensors = sum(entry.dtype is not None for entry in contents.entries.values())
        metadata.storage_data = tensors, tuple(sum(file.size_in_bytes for file in own) for own in results)
