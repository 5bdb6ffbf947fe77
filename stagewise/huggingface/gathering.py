"""Which rank writes each stored tensor, and how the shards that it lacks reach it, one tensor at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from stagewise.checkpoint.collectives import Collectives, lost_contact_as_error
from stagewise.checkpoint.format.index import Box, covers_once
from stagewise.checkpoint.format.tensor_bytes import view_of_box
from stagewise.errors import IncompleteCheckpointError, KeyCollisionError
from stagewise.huggingface.key_mapping import Region
from stagewise.huggingface.local_shards import LocalWeight
from stagewise.huggingface.safetensors_files import TensorInfo
from stagewise.names import summarize_names

Holding = Mapping[str, tuple[TensorInfo, Sequence[Box]]]
"""One rank's tensors, each with the boxes of its shards."""


class Transfer(NamedTuple):
    """A region that goes to, or comes from, the rank ``peer``."""

    peer: int
    region: Region
    tag: int


@dataclass
class Round:
    """One rank's part in bringing each writer its next tensors."""

    sends: list[Transfer] = field(default_factory=list)
    receives: list[tuple[Region, torch.dtype, list[Transfer]]] = field(default_factory=list)


class Holders:
    """Who holds which shard, over all ranks."""

    def __init__(self, holdings: Sequence[Holding]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._ranks: dict[str, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._load = [0] * len(holdings)
        for rank, holding in enumerate(holdings):
            for name, (info, boxes) in holding.items():
                if self.tensors.setdefault(name, info) != info:
                    raise KeyCollisionError(
                        f"the ranks hold {name} with different shapes or dtypes. Split the model with split_model(), "
                        "and cast it alike on every rank."
                    )
                for box in boxes:
                    self._ranks[name][box].append(rank)
        if gaps := [name for name, info in self.tensors.items() if not covers_once(info.shape, self._ranks[name])]:
            raise IncompleteCheckpointError(
                f"the ranks' shards of {summarize_names(gaps)} do not cover them once. Nothing was written. "
                "Call save_pretrained() on every rank that holds a part of the model."
            )

    def choose_writer(self, regions: Sequence[Region]) -> int:
        """Of the ranks that hold some of the regions, the one with the least to write so far."""
        ranks = {rank for region in regions for _, holders in self._overlaps(region) for rank in holders}
        writer = min(ranks or [0], key=lambda rank: (self._load[rank], rank))
        self._load[writer] += sum(math.prod(region.sizes) for region in regions)
        return writer

    def rounds(self, wanted: Sequence[Sequence[Sequence[Region]]]) -> list[list[Round]]:
        """Each rank's rounds, if in round ``i`` the rank ``r`` gets the regions ``wanted[r][i]``."""
        count = max(map(len, wanted))
        rounds = [[Round() for _ in range(count)] for _ in wanted]
        for writer, steps in enumerate(wanted):
            for number, regions in enumerate(steps):
                tag = 0
                for region in regions:
                    transfers = []
                    for common, holders in self._overlaps(region):
                        sender = writer if writer in holders else holders[writer % len(holders)]
                        tag += 1
                        transfers.append(Transfer(sender, common, tag))
                        if sender != writer:
                            rounds[sender][number].sends.append(Transfer(writer, common, tag))
                    rounds[writer][number].receives.append((region, self.tensors[region.name].dtype, transfers))
        return rounds

    def _overlaps(self, region: Region) -> list[tuple[Region, list[int]]]:
        overlaps = [(region.overlap(*box), ranks) for box, ranks in self._ranks[region.name].items()]
        return [(common, ranks) for common, ranks in overlaps if common]


class Exchange:
    """Runs this rank's rounds in order. A rank that stops early must call ``finish``, or its peers would wait."""

    def __init__(self, rounds: Sequence[Round], weights: Mapping[str, LocalWeight], collectives: Collectives) -> None:
        self._rounds, self._weights, self._collectives = iter(rounds), weights, collectives

    def next_regions(self) -> list[torch.Tensor]:
        """The values of the next round's regions: views of the model's own memory, where that has them."""
        return self._run(next(self._rounds))

    def finish(self) -> None:
        for each in self._rounds:
            self._run(each)

    def _run(self, this_round: Round) -> list[torch.Tensor]:
        group = self._collectives.group
        outgoing = [_as_bytes(self._local(send.region).cpu().contiguous()) for send in this_round.sends]
        with lost_contact_as_error():
            pending = [
                dist.isend(tensor, group=group, group_dst=send.peer, tag=send.tag)
                for send, tensor in zip(this_round.sends, outgoing, strict=True)
            ]
            values = [self._assemble(*each) for each in this_round.receives]
            for work in filter(None, pending):
                work.wait()
        return values

    def _assemble(self, region: Region, dtype: torch.dtype, transfers: Sequence[Transfer]) -> torch.Tensor:
        if [transfer.peer for transfer in transfers] == [self._collectives.rank]:
            return self._local(region)
        whole = torch.empty(region.sizes, dtype=dtype, device="cpu")
        for peer, piece, tag in transfers:
            place = view_of_box(whole, piece.offsets_from(region.offsets), piece.sizes)
            if peer == self._collectives.rank:
                place.copy_(self._local(piece))
                continue
            buffer = place if place.is_contiguous() else torch.empty_like(place, memory_format=torch.contiguous_format)
            dist.recv(_as_bytes(buffer), group=self._collectives.group, group_src=peer, tag=tag)
            if buffer is not place:
                place.copy_(buffer)
        return whole

    def _local(self, region: Region) -> torch.Tensor:
        for offsets, local in self._weights[region.name].shards:
            if region.overlap(offsets, tuple(local.shape)) == region:
                return view_of_box(local, region.offsets_from(offsets), region.sizes)
        raise LookupError(f"this rank does not hold {region}")


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """gloo does not send every dtype."""
    return tensor.view(-1).view(torch.uint8)
