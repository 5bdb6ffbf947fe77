"""Three ways to write and read the same tensors: Stagewise, stock DCP, and the bare minimum."""

import os
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash

import stagewise
from checkpoint_benchmark.workload import Workload
from stagewise.checkpoint.format.index import BLOCK_BYTES
from stagewise.checkpoint.format.tensor_bytes import host_bytes
from stagewise.checkpoint.storage import LocalStore


class Ours:
    """With the audit and the checksums, which cannot be turned off."""

    name = "Stagewise"

    def save(self, path: Path, work: Workload) -> None:
        stagewise.save(path, model=work.part, optimizer=work.optimizer, layout=work.layout)

    def load(self, path: Path, work: Workload) -> None:
        stagewise.load(path, model=work.part, optimizer=work.optimizer)


class Stock:
    """With plan caching, and with neither audit nor checksums."""

    def __init__(self, work: Workload, threads: int) -> None:
        self.name = f"stock DCP, {threads} thread{'s' * (threads > 1)}"
        self._threads = threads
        self._state = work.flat()
        self._planner_class = type(f"Planner{id(self)}", (dcp.DefaultSavePlanner,), {})  # The cache goes by class name.

    def options(self, path: Path) -> dict[str, object]:
        writer = dcp.FileSystemWriter(path, thread_count=self._threads)
        return {"storage_writer": writer, "planner": self._planner_class(enable_plan_caching=True)}

    def save(self, path: Path, work: Workload) -> None:
        dcp.save(self._state, **self.options(path))

    def load(self, path: Path, work: Workload) -> None:
        dcp.load(self._state, checkpoint_id=path)


class Bare:
    """The tensors' bytes through xxh3 and one file per rank, synced. No names, format, audit or commit."""

    def __init__(self, work: Workload, early_writeback: bool) -> None:
        self.name = "bare limit" if early_writeback else "bare, synced only at the end"
        self._early_writeback = early_writeback
        memory = [host_bytes(tensor) for tensor in work.flat().values()]
        self._blocks = [view[at : at + BLOCK_BYTES] for view in memory for at in range(0, len(view), BLOCK_BYTES)]

    def save(self, path: Path, work: Workload) -> None:
        path.mkdir(exist_ok=True)
        name = str(dist.get_rank())
        with LocalStore(str(path)).create(name) if self._early_writeback else open(path / name, "wb", 0) as file:
            for block in self._blocks:
                xxhash.xxh3_64_intdigest(block)
                file.write(block)
            if not self._early_writeback:
                os.fsync(file.fileno())

    def load(self, path: Path, work: Workload) -> None:
        with open(path / str(dist.get_rank()), "rb", 0) as file:
            for block in self._blocks:
                file.readinto(block)
                xxhash.xxh3_64_intdigest(block)
