"""DCP's ``CheckpointableTensor``: an ordinary tensor whose attributes say which shards of a larger one it holds.

DCP knows the protocol from torch 2.14. It is only four attributes, so it is honoured here under any version.
"""

import math
from typing import Any

import torch

from stagewise.checkpoint.format.index import Shape

_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


def is_checkpointable(value: Any) -> bool:
    return hasattr(value, "global_offsets") and all(hasattr(value, field) for field in _FIELDS)


def global_shape(tensor: Any) -> Shape:
    """The shape under which any tensor is stored."""
    return tuple(tensor.global_shape if is_checkpointable(tensor) else tensor.shape)


def annotated_shards(tensor: Any) -> list[tuple[Shape, torch.Tensor]]:
    """Each shard's place in the whole, and a view of it."""
    shards = []
    for offsets, starts, sizes in zip(tensor.global_offsets, tensor.local_offsets, tensor.local_sizes, strict=True):
        merged = len(sizes) - tensor.ndim + 1  # The local tensor's rows may stand for several leading dimensions.
        lengths = (math.prod(sizes[:merged]), *sizes[merged:]) if sizes else ()
        view = tensor[tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=False))]
        shards.append((tuple(offsets), view.view(tuple(sizes))))
    return shards


def sharded_like(parameter: torch.Tensor, state: Any) -> Any:
    """Optimizers build their state with ``zeros_like``, which drops the parameter's attributes."""
    if not is_checkpointable(parameter) or type(state) is not torch.Tensor or state.shape != parameter.shape:
        return state
    annotated = state.detach()
    for field in _FIELDS:
        setattr(annotated, field, getattr(parameter, field))
    return annotated
