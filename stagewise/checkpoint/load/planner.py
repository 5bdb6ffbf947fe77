"""The planner with which ``dcp.load`` fills live tensors: which part of which chunk each local shard needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, ReadItem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from stagewise.checkpoint.format.index import Box, Chunk, Entry, Shape
from stagewise.checkpoint.state.shards import shards_of


class ReadPlanner(DefaultLoadPlanner):
    """Takes pairs of a stored name and a tensor in place of a state dict.

    Two stages of one rank may each have a tensor for one name, which a dict cannot say. And the names are matched
    by now, so DCP need not walk them again.
    """

    def __init__(self, targets: Sequence[tuple[str, torch.Tensor]], entries: Mapping[str, Entry]) -> None:
        super().__init__()
        self._targets = targets
        self._entries = entries
        self._views: list[torch.Tensor] = []

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        """The tensors are fixed at construction."""

    @torch.no_grad()
    def create_local_plan(self) -> LoadPlan:
        items = []
        known_offsets: dict[object, list[Shape]] = {}
        for name, tensor in self._targets:
            for offsets, shard in shards_of(name, tensor, known_offsets):
                for position, chunk in enumerate(self._entries[name].chunks):
                    if box := _overlap(chunk, offsets, tuple(shard.shape)):
                        items.append(self._item(MetadataIndex(name, None, position), chunk, box, offsets, shard))
        # The reader writes to their memory, unseen by autograd and by whatever else watches for changes.
        torch.autograd.graph.increment_version(self._views)
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return self._views[read_item.dest_index.index or 0]

    def _item(self, source: MetadataIndex, chunk: Chunk, box: Box, offsets: Shape, shard: torch.Tensor) -> ReadItem:
        start, sizes = box
        in_shard, in_chunk = _relative(start, offsets), _relative(start, chunk.offsets)
        if sizes != shard.shape:
            shard = shard[tuple(slice(low, low + size) for low, size in zip(in_shard, sizes, strict=True))]
        self._views.append(shard)
        destination = MetadataIndex(source.fqn, None, len(self._views) - 1)
        return ReadItem(LoadItemType.TENSOR, destination, in_shard, source, in_chunk, torch.Size(sizes))


def _overlap(chunk: Chunk, offsets: Shape, sizes: Shape) -> Box | None:
    if (chunk.offsets, chunk.sizes) == (offsets, sizes):
        return offsets, sizes
    start, lengths = [], []
    for low, size, chunk_low, chunk_size in zip(offsets, sizes, chunk.offsets, chunk.sizes, strict=True):
        start.append(max(low, chunk_low))
        lengths.append(min(low + size, chunk_low + chunk_size) - start[-1])
        if lengths[-1] <= 0:
            return None
    return tuple(start), tuple(lengths)


def _relative(point: Shape, origin: Shape) -> torch.Size:
    return torch.Size([here - there for here, there in zip(point, origin, strict=True)])
