"""The planner for a save that the audit has already planned."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from stagewise.checkpoint.format import values
from stagewise.checkpoint.format.state_dict import flatten
from stagewise.checkpoint.state.shards import LocalShard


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
