"""Stock DCP's plan, commit and open for the same job."""

import time
from pathlib import Path

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemReader, FileSystemWriter, SavePlan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from planning_benchmark.job import infos_of
from planning_benchmark.measuring import OpenCost, SaveCost, peak_bytes, timed
from stagewise import Layout
from stagewise._torch import StorageInfo
from stagewise.checkpoint.state.shards import ShardInfo


def measure_save(folder: Path, world_size: int, layout: Layout) -> SaveCost:
    """With plan caching, a repeated save costs it the commit alone."""
    properties, plans = TensorProperties(torch.float32), []
    for rank in range(world_size):
        items = [write_item(info, properties) for info in infos_of(rank, world_size, layout)]
        plans.append(SavePlan(items, planner_data={item.index.fqn: (item.index.fqn,) for item in items}))
    before = peak_bytes()
    planning, (planned, metadata) = timed(lambda: DefaultSavePlanner().create_global_plan(plans))
    results = []
    for rank, plan in enumerate(planned):
        file, size = f"__{rank}_0.distcp", 1 << 20
        places = enumerate(plan.items)
        results.append([WriteResult(item.index, size, StorageInfo(file, at * size, size)) for at, item in places])
    writer = FileSystemWriter(folder / "repeated")
    writer.set_up_storage_writer(True, rank=0)
    writer.prepare_local_plan(planned[0])
    commit = timed(lambda: writer.finish(metadata, results))[0]
    return SaveCost(planning, commit, commit, peak_bytes() - before, sum(map(len, results)))


def measure_open(folder: Path, world_size: int, layout: Layout) -> OpenCost:
    """Reading ``.metadata``, with no plan yet."""
    before, started = peak_bytes(), time.perf_counter()
    FileSystemReader(folder / "repeated").read_metadata()
    return OpenCost(time.perf_counter() - started, peak_bytes() - before)


def write_item(info: ShardInfo, properties: TensorProperties) -> WriteItem:
    if info.dtype is None:
        return WriteItem(MetadataIndex(info.name), WriteItemType.BYTE_IO)
    chunk = ChunkStorageMetadata(torch.Size(info.offsets), torch.Size(info.sizes))
    data = TensorWriteData(chunk, properties, torch.Size(info.shape))
    kind = WriteItemType.SHARD if info.shape else WriteItemType.TENSOR
    return WriteItem(MetadataIndex(info.name, chunk.offsets), kind, tensor_data=data)
