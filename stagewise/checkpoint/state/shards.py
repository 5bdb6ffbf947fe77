"""What a rank holds, as plain data that is cheap to send and to compare."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.utils import find_state_dict_object
from torch.distributed.tensor import DTensor

from stagewise.checkpoint.format.index import Box, Shape
from stagewise.checkpoint.format.tensor_bytes import is_dense
from stagewise.checkpoint.state.checkpointable import annotated_shards, global_shape, is_checkpointable
from stagewise.checkpoint.state.items import MODEL_KINDS, Item, Kind
from stagewise.checkpoint.state.subclasses import items_of_parts, local_tensor, must_be_taken_apart
from stagewise.errors import ConfigError


class ShardInfo(NamedTuple):
    """Describes a value, or one shard of a tensor, that a rank holds."""

    name: str
    kind: Kind
    part: int = 0
    dtype: torch.dtype | None = None
    shape: Shape = ()
    offsets: Shape = ()
    sizes: Shape = ()
    parameter: str = ""
    path: tuple[str | int, ...] = ()
    on_host: bool = True
    twin_of: str = ""
    """The model key under which this rank has already listed the very same tensor."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize if self.dtype else 0


class LocalShard(NamedTuple):
    """A shard's description, its local value, and the item that it is a part of."""

    info: ShardInfo
    value: Any
    item: Item


@torch.no_grad()
def local_shards(items: Iterable[Item]) -> list[LocalShard]:
    """Cut items into the shards that this rank holds. A tensor subclass gives those of its parts."""
    shards = []
    first_name: dict[int, str] = {}
    known_offsets: dict[object, list[Shape]] = {}
    for item in _plain_items(items):
        name, kind, value, part, path, parameter, _, _ = item
        if not is_dense(value):
            shards.append(LocalShard(ShardInfo(name, kind, part, None, (), (), (), parameter, path), value, item))
            continue
        twin_of = ""
        if kind in MODEL_KINDS:
            twin_of = first_name.get(id(value), "")
            first_name.setdefault(id(value), name)
        for offsets, local in shards_of(name, value, known_offsets):
            if local.is_meta:
                raise ConfigError(f"{name} is on the meta device and has no values. Call materialize(), then fill it.")
            box = global_shape(value), offsets, tuple(local.shape)
            info = ShardInfo(name, kind, part, value.dtype, *box, parameter, path, local.is_cpu, twin_of)
            shards.append(LocalShard(info, local, item))
    return shards


def shards_of(name: str, tensor: torch.Tensor, known: dict[object, list[Shape]]) -> list[tuple[Shape, torch.Tensor]]:
    """Working out where a shard lies is slow, so ``known`` keeps the answer for tensors that are sharded alike."""
    if is_checkpointable(tensor):
        return annotated_shards(tensor)
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return [((0,) * tensor.ndim, tensor)]
    if not isinstance(tensor, DTensor):
        return _shards_as_dcp_sees_them(tensor)
    if any(placement.is_partial() for placement in tensor.placements):
        raise ConfigError(f"{name} is a partial sum on each rank. Call redistribute() to reduce it first.")
    local = tensor.to_local()
    if hasattr(local, "__create_write_items__"):  # It may hold several shards.
        return _shards_as_dcp_sees_them(tensor)
    sharding = tensor.device_mesh, tensor.placements, tensor.shape
    if sharding not in known:
        known[sharding] = [offsets for offsets, _ in _shards_as_dcp_sees_them(tensor)]
    return [(offsets, local) for offsets in known[sharding]]


@torch.no_grad()
def box_of(name: str, tensor: torch.Tensor) -> Box:
    """Where this rank's one shard of a tensor lies."""
    offsets = shards_of(name, tensor, {})[0][0] if isinstance(tensor, DTensor) else (0,) * tensor.ndim
    return offsets, tuple(local_tensor(tensor).shape)


def _plain_items(items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        is_special = isinstance(item.value, torch.Tensor) and type(item.value) not in (torch.Tensor, nn.Parameter)
        if is_special and must_be_taken_apart(item):
            yield from items_of_parts(item, box_of(item.name, item.value))
        else:
            yield item


def _shards_as_dcp_sees_them(tensor: torch.Tensor) -> list[tuple[Shape, torch.Tensor]]:
    indexes = [item.index for item in create_default_local_save_plan({"": tensor}, False).items]
    return [(tuple(index.offset or ()), find_state_dict_object({"": tensor}, index)) for index in indexes]
