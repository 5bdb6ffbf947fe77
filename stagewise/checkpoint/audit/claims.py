"""What a rank holds, as plain data that is cheap to send and to compare."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.utils import find_state_dict_object

from stagewise.checkpoint.format.contents import Shape
from stagewise.checkpoint.state import Item, Kind, is_dense
from stagewise.errors import ConfigError


class Claim(NamedTuple):
    """One rank's statement that it holds a value, or one shard of a tensor."""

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
    """The model key under which this rank has already claimed the very same tensor."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize if self.dtype else 0


class Piece(NamedTuple):
    """A claim with the local value that it stands for."""

    claim: Claim
    value: Any
    item: Item


def take_stock(items: Iterable[Item]) -> list[Piece]:
    """Cut items into the pieces that this rank holds."""
    pieces = []
    first_name: dict[int, str] = {}
    for item in items:
        name, kind, value, part, path, parameter, _ = item
        if not is_dense(value):
            pieces.append(Piece(Claim(name, kind, part, parameter=parameter, path=path), value, item))
            continue
        twin_of = ""
        if kind is Kind.PARAMETER or kind is Kind.BUFFER:
            twin_of = first_name.get(id(value), "")
            first_name.setdefault(id(value), name)
        for offsets, local in _local_shards(name, value):
            box = tuple(value.shape), offsets, tuple(local.shape)
            claim = Claim(name, kind, part, value.dtype, *box, parameter, path, local.is_cpu, twin_of)
            pieces.append(Piece(claim, local, item))
    return pieces


def _local_shards(name: str, tensor: torch.Tensor) -> list[tuple[Shape, torch.Tensor]]:
    if tensor.is_meta:
        raise ConfigError(f"{name} is on the meta device and has no values. Call to_empty() and initialize it first.")
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return [((0,) * tensor.ndim, tensor)]
    with torch.no_grad():
        indexes = [item.index for item in create_default_local_save_plan({name: tensor}, False).items]
        return [(tuple(index.offset or ()), find_state_dict_object({name: tensor}, index)) for index in indexes]
