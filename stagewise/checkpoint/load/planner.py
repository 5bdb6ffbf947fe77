"""The planner with which ``dcp.load`` fills live tensors: which part of which chunk each local shard needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, LoadPlan, Metadata, ReadItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType

from stagewise.checkpoint.format.index import Box, Shape
from stagewise.checkpoint.format.state_dict import flatten
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.checkpoint.state.shards import shards_of


class MatchedTensorsPlanner(DefaultLoadPlanner):
    """Plans for a state dict of tensors whose names and shapes are known to match, and so does not check them again.

    Args:
        repeats: Further tensors for names in the state dict. Two stages of one rank may each have one.
    """

    def __init__(self, repeats: Sequence[tuple[str, torch.Tensor]]) -> None:
        super().__init__()
        self._repeats = repeats
        self._views: list[torch.Tensor] = []

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        self.state_dict = flatten(state_dict)
        self._stored: dict[str, Any] = metadata.state_dict_metadata if metadata else {}

    @torch.no_grad()
    def create_local_plan(self) -> LoadPlan:
        items = []
        known_offsets: dict[object, list[Shape]] = {}
        known_overlaps: dict[tuple[int, Box], list[tuple[int, Box]]] = {}
        for name, tensor in (*self.state_dict.items(), *self._repeats):
            for offsets, shard in shards_of(name, tensor, known_offsets):
                chunks, own = self._stored[name].chunks, (offsets, tuple(shard.shape))
                if (id(chunks), own) not in known_overlaps:  # Tensors that were sharded alike share their chunks.
                    overlaps = ((position, _overlap(chunk, *own)) for position, chunk in enumerate(chunks))
                    known_overlaps[id(chunks), own] = [(position, box) for position, box in overlaps if box]
                for position, box in known_overlaps[id(chunks), own]:
                    items.append(self._item(MetadataIndex(name, None, position), chunks[position], box, offsets, shard))
        return LoadPlan(items)

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        return self._views[read_item.dest_index.index or 0]

    def _item(
        self, source: MetadataIndex, chunk: ChunkStorageMetadata, box: Box, offsets: Shape, shard: torch.Tensor
    ) -> ReadItem:
        start, sizes = box
        in_shard, in_chunk = _relative(start, offsets), _relative(start, chunk.offsets)
        if sizes != shard.shape:
            shard = view_of_box(shard, in_shard, sizes)
        self._views.append(shard)
        destination = MetadataIndex(source.fqn, None, len(self._views) - 1)
        return ReadItem(LoadItemType.TENSOR, destination, in_shard, source, in_chunk, torch.Size(sizes))


def _overlap(chunk: ChunkStorageMetadata, offsets: Shape, sizes: Shape) -> Box | None:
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
