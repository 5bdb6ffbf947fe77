"""Cutting and joining the shards of a tensor subclass.

Only the subclass knows how its inner tensors follow its rows: codes may be packed, scales cover blocks, and a lookup
table is the same everywhere. So its own ``slice`` does the cutting, and is the judge of every way of joining.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from stagewise.checkpoint.format.index import Box, Shape
from stagewise.checkpoint.format.subclasses.context import SubclassError, map_container
from stagewise.checkpoint.format.subclasses.parts import Parts, flatten, unflatten
from stagewise.checkpoint.format.tensor_bytes import same_bits

Shard = tuple[Shape, torch.Tensor]
"""A shard's offsets in the whole, and its value."""


def overlaps(one: Box, other: Box) -> bool:
    sides = zip(*one, *other, strict=True)
    return all(max(low, start) < min(low + size, start + length) for low, size, start, length in sides)


def assemble(shards: Sequence[Shard], box: Box) -> torch.Tensor:
    """The part ``box`` of the whole, from the shards that overlap it. Nothing is quantized again."""
    if not shards:
        raise SubclassError("this rank's shard is empty")
    trimmed = []
    for offsets, tensor in shards:
        for dim, (offset, low, size) in enumerate(zip(offsets, *box, strict=True)):
            start, end = max(low - offset, 0), min(low + size - offset, tensor.shape[dim])
            if end - start < tensor.shape[dim]:
                tensor = _slice(tensor, dim, start, end)
        trimmed.append((offsets, tensor))
    return _join_grid(trimmed, 0)


def _join_grid(shards: Sequence[Shard], dim: int) -> torch.Tensor:
    if len(shards) == 1:
        return shards[0][1]
    by_offset: dict[int, list[Shard]] = {}
    for offsets, tensor in shards:
        by_offset.setdefault(offsets[dim], []).append((offsets, tensor))
    row = [_join_grid(by_offset[offset], dim + 1) for offset in sorted(by_offset)]
    return _join(row, dim) if len(row) > 1 else row[0]


def _join(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """Each inner tensor is either concatenated or shared. The right choice slices back to the shards."""
    shards = [flatten(_slice(tensor, dim, 0, tensor.shape[dim])) for tensor in tensors]
    first, old_shape = shards[0], tuple(tensors[0].shape)
    shape = (*old_shape[:dim], sum(tensor.shape[dim] for tensor in tensors), *old_shape[dim + 1 :])
    record = _with_shape(first.record, old_shape, shape) | {"stride": torch.empty(shape, device="meta").stride()}
    choices = [_ways_to_join([shard.tensors[name] for shard in shards]) for name in first.tensors]
    for choice in product(*choices):
        try:
            joined = unflatten(record, dict(zip(first.tensors, choice, strict=True)))
            if joined.shape == shape and _slices_back(joined, shards, dim):
                return joined
        except SubclassError:
            continue
    raise SubclassError(f"no concatenation of its inner tensors along dimension {dim} gives the saved shards back")


def _ways_to_join(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    first = tensors[0]
    ways = [first] if all(same_bits(first, other) for other in tensors[1:]) else []
    for dim in range(first.ndim):
        if len({(*tensor.shape[:dim], *tensor.shape[dim + 1 :]) for tensor in tensors}) == 1:
            ways.append(torch.cat(list(tensors), dim))
    return ways


def _slices_back(joined: torch.Tensor, shards: Sequence[Parts], dim: int) -> bool:
    start = 0
    for record, tensors in shards:
        end = start + record["shape"][dim]
        found = flatten(_slice(joined, dim, start, end))
        if repr(found.record["context"]) != repr(record["context"]) or found.tensors.keys() != tensors.keys():
            return False
        if not all(same_bits(found.tensors[name], tensor) for name, tensor in tensors.items()):
            return False
        start = end
    return True


def _slice(tensor: torch.Tensor, dim: int, start: int, end: int) -> torch.Tensor:
    what = f"its slice {start}:{end} along dimension {dim}"
    try:
        part = torch.ops.aten.slice.Tensor(tensor, dim, start, end)
    except Exception as error:  # Each subclass has its own way to say that it cannot.
        raise SubclassError(f"{what} raised {error!r}") from error
    if type(part) is not type(tensor) or part.shape[dim] != end - start:
        raise SubclassError(f"{what} is a {type(part).__name__} of shape {list(part.shape)}")
    return part


def _with_shape(value: Any, old: Shape, new: Shape) -> Any:
    """A record that repeats the outer shape, as packed formats must, with the new one in each place."""
    if isinstance(value, list | tuple) and all(type(size) is int for size in value) and tuple(value) == old:
        return type(value)(new)
    return map_container(lambda inner: _with_shape(inner, old, new), value)
