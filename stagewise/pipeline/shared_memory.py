"""Parameters that are separate objects and one memory: aliases, and the transposes that peft ties."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import nn


class SharedMemory(NamedTuple):
    """Pairs of parameters, of which the first comes earlier in the model."""

    aliases: list[tuple[nn.Parameter, nn.Parameter]]
    transposes: list[tuple[nn.Parameter, nn.Parameter]]
    overlaps: list[tuple[nn.Parameter, nn.Parameter]]
    """Any other two that have elements in common."""


def shared_memory(values: Iterable[Any]) -> SharedMemory:
    """It works on the meta device too, where a view has its base's storage though no address."""
    views: dict[torch.UntypedStorage, list[nn.Parameter]] = defaultdict(list)
    for value in {id(value): value for value in values}.values():
        if type(value) is nn.Parameter and value.layout is torch.strided and value.numel():
            views[value.untyped_storage()].append(value)
    found, copies = SharedMemory([], [], []), set()
    for parameters in views.values():
        extents = [(parameter, _bytes(parameter)) for parameter in parameters]
        for (first, one), (second, other) in combinations(extents, 2):
            if one.start >= other.stop or other.start >= one.stop or first in copies or second in copies:
                continue
            if _place(first) == _place(second):
                found.aliases.append((first, second))
                copies.add(second)
            elif first.ndim == 2 and _place(first.detach().T) == _place(second):
                found.transposes.append((first, second))
                copies.add(second)
            elif first.is_contiguous() or second.is_contiguous():  # Two strided views may interleave.
                found.overlaps.append((first, second))
    return found


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _bytes(tensor: torch.Tensor) -> range:
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start * tensor.itemsize, (last + 1) * tensor.itemsize)
