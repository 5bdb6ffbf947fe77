"""Stagewise's audit, commit and open, with what the other ranks would send made up beforehand."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, TensorProperties, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult

from planning_benchmark.job import SETTINGS, TP, infos_of
from planning_benchmark.measuring import OpenCost, SaveCost, peak_bytes, timed
from stagewise import AtomicStorageWriter, Layout
from stagewise.checkpoint.audit.auditor import Auditor, check_agreement, take_fingerprints
from stagewise.checkpoint.collectives import Collectives, calling_dcp
from stagewise.checkpoint.format.data_file import data_file_name
from stagewise.checkpoint.format.index import BLOCK_BYTES, Chunk
from stagewise.checkpoint.format.index_parts import Part
from stagewise.checkpoint.format.keys import CheckpointKeys
from stagewise.checkpoint.format.sharded_index.encoder import IndexEncoder
from stagewise.checkpoint.format.sharded_index.footer import WrittenFile, encode_footer, written_file
from stagewise.checkpoint.format.state_dict import nest
from stagewise.checkpoint.format.stored_checkpoint import StoredCheckpoint
from stagewise.checkpoint.load.planner import MatchedTensorsPlanner
from stagewise.checkpoint.load.reader import SelectedTensorsReader
from stagewise.checkpoint.save.descriptions import AuditDescription, PlannerDescription
from stagewise.checkpoint.save.saver import empty_contents
from stagewise.checkpoint.save.writer import write_one_file
from stagewise.checkpoint.state.items import Item, Kind
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo
from stagewise.checkpoint.storage import open_store

_HEAD, _TAIL, _DIGEST = 704, 873, "0123456789abcdef"
READER = TP + 1
"""The rank whose open is timed. The footers of the first two TP groups are all that it needs."""


class Coordinator(Collectives):
    """The coordinator of a job whose other ranks have already reported. Their values equal their replicas'."""

    def __init__(self, infos: list[list[ShardInfo]], layout: Layout) -> None:
        self.rank, self.size, self.is_coordinator = 0, len(infos), True
        self._plans = [(own, layout.stages) for own in infos]
        self.fingerprints: list[list[bytes]] = []

    def max(self, number: int) -> int:
        return number

    def gather(self, value: Any) -> list[Any]:
        return [value, *(self._plans if isinstance(value, tuple) else self.fingerprints)[1:]]

    def scatter(self, values: Sequence[Any]) -> Any:
        return values[0]


def shards_for(infos: list[ShardInfo]) -> list[LocalShard]:
    """Only what is replicated is ever read, so the large shards need no memory."""
    values = [
        torch.zeros(c.sizes, device="cpu" if len(c.shape) < 2 else "meta")
        if c.dtype
        else SETTINGS[c.name.rpartition(".")[2]]
        for c in infos
    ]
    return [LocalShard(c, value, Item(c.name, c.kind, value)) for c, value in zip(infos, values, strict=True)]


def measure_save(folder: Path, world_size: int, layout: Layout) -> SaveCost:
    infos = [list(infos_of(rank, world_size, layout)) for rank in range(world_size)]
    ranks, shards = Coordinator(infos, layout), shards_for(infos[0])
    auditor, encoder, before = Auditor(ranks), IndexEncoder(), peak_bytes()
    planning, assignment = timed(lambda: auditor.check_names(shards, layout))
    plan, per_stage = auditor.plan, world_size // layout.pp_degree
    for first in range(0, world_size, per_stage):
        held = shards_for(infos[first])
        ranks.fingerprints += [take_fingerprints(held, own) for own in plan.assignments[first : first + per_stage]]
    planning += timed(lambda: check_agreement(ranks, shards, assignment, plan))[0]
    files = _Files(world_size, lambda rank: [infos[rank][position] for position in plan.assignments[rank].write])

    def commit(step: str) -> float:
        store, description = open_store(folder / step), AuditDescription(plan, empty_contents(layout, None, None))
        writer = AtomicStorageWriter.after_audit(store, description, write_one_file, encoder, is_shared=True)
        return files.commit(folder / step, writer, dcp.Metadata({}))

    first_commit = commit("first")
    again = timed(lambda: check_agreement(ranks, shards, auditor.check_names(shards, layout), plan))[0]
    return SaveCost(planning, first_commit, again + commit("repeated"), peak_bytes() - before, files.chunks)


def measure_commit_alone(folder: Path, world_size: int, layout: Layout) -> SaveCost:
    """With no audit, whose input would not fit in memory. Of the copies of a shard, the first rank's is written."""
    first, keys = list(infos_of(0, world_size, layout)), {}
    for info in first:
        is_tensor = info.dtype is not None
        properties = TensorProperties(torch.float32)
        keys[info.name] = TensorStorageMetadata(properties, info.shape, []) if is_tensor else BytesStorageMetadata()

    def written_by(rank: int) -> list[ShardInfo]:
        own = infos_of(rank, world_size, layout, with_values=False) if rank else first
        return [info for info in own if all(info.sizes) and (len(info.shape) > 1 or rank % TP == 0)]

    before, files, writer = peak_bytes(), _Files(world_size, written_by), AtomicStorageWriter(folder)
    commits = []
    for step in ("first", "repeated"):
        writer.reset(folder / step)
        commits.append(files.commit(folder / step, writer, dcp.Metadata(keys)))
    return SaveCost(math.nan, *commits, peak_bytes() - before, files.chunks)


def measure_open(folder: Path, world_size: int, layout: Layout) -> OpenCost:
    """All of a load but the reading of data: which bytes of which files the rank needs, and their checksums."""
    infos, tensors, reads = list(infos_of(READER, world_size, layout)), {}, []
    for info in infos:
        if info.dtype:
            tensors[info.name] = shard = torch.empty(info.sizes, device="meta")
            shard.global_shape, shard.global_offsets = info.shape, (info.offsets,)
            shard.local_offsets, shard.local_sizes = ((0,) * shard.ndim,), (info.sizes,)
    before, started = peak_bytes(), time.perf_counter()
    with StoredCheckpoint(folder / "repeated") as stored, calling_dcp(None):
        CheckpointKeys(stored, {info.name for info in infos if info.kind is Kind.PARAMETER})
        reader = SelectedTensorsReader(stored, tensors, reads)
        dcp.load(nest(tensors), storage_reader=reader, planner=MatchedTensorsPlanner([]), no_dist=True)
        values = [stored.contents.entries[info.name].chunks[0] for info in infos if not info.dtype]
    if sum(read.target.nbytes for read in reads) != sum(info.nbytes for info in infos) or not values:
        raise SystemExit("The rank did not find all of its share.")
    return OpenCost(time.perf_counter() - started, peak_bytes() - before)


class _Files:
    """Each rank's data file: what it reports, and for the first ranks a sparse file that ends in the real footer."""

    def __init__(self, world_size: int, written_by: Callable[[int], list[ShardInfo]]) -> None:
        self._reports: list[WrittenFile] = []
        self._footers: list[bytes] = []
        self.chunks = 0
        for rank in range(world_size):
            infos, chunks, end, is_read = written_by(rank), [], 0, rank < 2 * TP
            for info in infos:
                size = info.nbytes
                blocks = _DIGEST * math.ceil(size / BLOCK_BYTES) if is_read else ""
                chunks.append(Chunk(info.offsets, info.sizes, "", end, _HEAD + size + _TAIL, _DIGEST, _HEAD, blocks))
                end += _HEAD + size + _TAIL
            names, footer = [info.name for info in infos], Part(end, 100_000, _DIGEST)
            if is_read:
                raw, footer = encode_footer(names, chunks, end)
                self._footers.append(raw)
            self._reports.append(written_file(rank, "", names, chunks, footer))
            self.chunks += len(chunks)

    def commit(self, folder: Path, writer: AtomicStorageWriter, metadata: dcp.Metadata) -> float:
        """The seconds that the coordinator takes before and after the ranks write, syncs included."""
        seconds, plans = timed(lambda: writer.prepare_global_plan([dcp.SavePlan([])] * len(self._reports)))
        results = []
        for report, plan in zip(self._reports, plans, strict=True):
            report = report._replace(name=data_file_name(report.rank, 0, plan.storage_data.save_id))
            if report.shards_digest in plan.storage_data.known_shards:
                report = report._replace(shards=None)
            results.append([WriteResult(dcp.metadata.MetadataIndex(report.name), report.footer.end, report)])
        for (result,), raw in zip(results, self._footers, strict=False):
            with open(folder / result.storage_data.name, "wb") as file:
                file.seek(result.storage_data.footer.offset)
                file.write(raw)
        # Used alone, the writer unpickles .metadata for dcp.save to return. The product's own saves do not.
        with mock.patch.object(PlannerDescription, "report"):
            return seconds + timed(lambda: writer.finish(metadata, results))[0]
