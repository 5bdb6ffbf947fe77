"""Telling weights that have diverged from those that are meant to hold a NaN or an infinity.

NaN or +inf in a trained parameter is never meant. Other values may be, such as the -inf of a forbidden transition or a
buffer that starts as NaN. Those have diverged only in a tensor that was finite before.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.state.items import Kind
from stagewise.checkpoint.state.shards import LocalShard

_PROVENANCE_KEY = "non_finite"
_SLAB_ELEMENTS = 1 << 22


class NonFinite(NamedTuple):
    """The names of the model's tensors that are not finite."""

    names: frozenset[str] = frozenset()
    never_meant: frozenset[str] = frozenset()
    """Those that are trained, and hold NaN or +inf."""

    def diverged(self, before: Collection[str] | None) -> frozenset[str]:
        """``before`` has the tensors that were not finite earlier, or is ``None`` if there is nothing to compare to."""
        return self.never_meant if before is None else self.never_meant | self.names.difference(before)

    def to_provenance(self) -> dict[str, Any]:
        return {_PROVENANCE_KEY: sorted(self.names)} if self.names else {}


def recorded_non_finite(provenance: Mapping[str, Any]) -> frozenset[str]:
    names = provenance.get(_PROVENANCE_KEY)
    return frozenset(map(str, names)) if isinstance(names, list) else frozenset()


def find_on_all_ranks(collectives: Collectives, shards: Sequence[LocalShard]) -> NonFinite:
    with collectives.all_or_none("looking for weights that are not finite"):
        own = find_non_finite(shards)
    if not collectives.max(bool(own.names)):
        return own
    names: set[str] = set()
    never_meant: set[str] = set()
    for found in collectives.all_gather(own):
        names |= found.names
        never_meant |= found.never_meant
    return NonFinite(frozenset(names), frozenset(never_meant))


@torch.no_grad()
def find_non_finite(shards: Sequence[LocalShard]) -> NonFinite:
    """Read this rank's parameters and buffers once, on their device. An infinite buffer, like a mask, is left out."""
    sums: dict[torch.device, list[tuple[LocalShard, torch.Tensor]]] = {}
    for shard in shards:
        if shard.info.kind in (Kind.PARAMETER, Kind.BUFFER):
            for numbers in _real_numbers(shard):
                sums.setdefault(numbers.device, []).append((shard, numbers.sum()))
    names, never_meant = set(), set()
    for on_device in sums.values():
        # A sum is the fastest pass that NaN and infinity both survive. It can overflow, so suspects are read again.
        are_finite = torch.stack([total for _, total in on_device]).isfinite().tolist()
        suspects = {id(shard): shard for (shard, _), ok in zip(on_device, are_finite, strict=True) if not ok}
        for shard in suspects.values():
            extremes = [float(value) for numbers in _real_numbers(shard) for value in numbers.aminmax()]
            has_nan, is_parameter = any(map(math.isnan, extremes)), shard.info.kind is Kind.PARAMETER
            if has_nan or (is_parameter and any(map(math.isinf, extremes))):
                names.add(shard.info.name)
            if is_parameter and not shard.item.frozen and (has_nan or math.inf in extremes):
                never_meant.add(shard.info.name)
    return NonFinite(frozenset(names), frozenset(never_meant))


def _real_numbers(shard: LocalShard) -> Iterable[torch.Tensor]:
    """The shard's values, in a form that torch can add up. Integers and packed 4-bit floats are always finite."""
    dtype, tensor = shard.info.dtype, shard.value
    if dtype is None or not shard.info.nbytes or not (dtype.is_floating_point or dtype.is_complex):
        return ()
    if type(tensor) not in (torch.Tensor, nn.Parameter):  # A subclass may implement little more than a copy.
        tensor = torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor.detach())
    if dtype.is_complex:
        return (torch.view_as_real(tensor.resolve_conj()),)
    if dtype.itemsize > 1:
        return (tensor,)
    return (slab.float() for slab in tensor.reshape(-1).split(_SLAB_ELEMENTS)) if "float8" in str(dtype) else ()
