"""The coordinator's time and memory to plan a save of Llama-3-405B: ours with its audit, beside stock DCP's planner.

The ranks are synthetic: PP 8 x TP 8 x FSDP, each with its weights, both moments, steps and hyperparameters under
torchtitan's keys. Both sides start from all ranks' plans in memory, so neither is charged for sending them.
Times are CPU time, as planning runs on one thread.

    python scripts/benchmark_planning.py [--ranks 128 256 512 1024]
"""

import argparse
import gc
import math
import multiprocessing
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, SavePlan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from stagewise import Layout, Stage
from stagewise.checkpoint.audit.auditor import Auditor, check_agreement, take_fingerprints
from stagewise.checkpoint.audit.write_plan import Assignment
from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.index import GROUPS_PREFIX, STATE_PREFIX, Shape
from stagewise.checkpoint.state.items import Item, Kind
from stagewise.checkpoint.state.shards import LocalShard, ShardInfo

PP, TP = 8, 8
LAYERS, WIDTH, KEY_WIDTH, HIDDEN, VOCABULARY = 126, 16384, 1024, 53248, 128256
REPEATS = 5

# Each weight's shape, and the dimension that tensor parallelism cuts.
Weights = dict[str, tuple[Shape, int | None]]
BLOCK: Weights = {
    "attention.wq": ((WIDTH, WIDTH), 0),
    "attention.wk": ((KEY_WIDTH, WIDTH), 0),
    "attention.wv": ((KEY_WIDTH, WIDTH), 0),
    "attention.wo": ((WIDTH, WIDTH), 1),
    "feed_forward.w1": ((HIDDEN, WIDTH), 0),
    "feed_forward.w2": ((WIDTH, HIDDEN), 1),
    "feed_forward.w3": ((HIDDEN, WIDTH), 0),
    "attention_norm": ((WIDTH,), None),
    "ffn_norm": ((WIDTH,), None),
}
ENDS: Weights = {
    "tok_embeddings": ((VOCABULARY, WIDTH), 0),
    "norm": ((WIDTH,), None),
    "output": ((VOCABULARY, WIDTH), 0),
}
SETTINGS = {**torch.optim.AdamW([torch.zeros(1)], fused=True).defaults, "initial_lr": 1e-3}


class Cost(NamedTuple):
    first_seconds: float
    repeated_seconds: float
    peak_bytes: int
    """Beyond the ranks' plans."""
    entries: int
    """Of all ranks together."""
    writes: int


def weights_of(modules: tuple[str, ...]) -> Weights:
    blocks = {f"{module}.{name}": BLOCK[name] for module in modules if module not in ENDS for name in BLOCK}
    return {f"{name}.weight": found for name, found in (blocks | {m: ENDS[m] for m in modules if m in ENDS}).items()}


def llama_layout(layers: int) -> Layout:
    units = [("tok_embeddings",), *((f"layers.{layer}",) for layer in range(layers)), ("norm", "output")]
    runs = [units[stage * len(units) // PP : (stage + 1) * len(units) // PP] for stage in range(PP)]
    stages = tuple(Stage(index, index, sum(run, ())) for index, run in enumerate(runs))
    return Layout(stages, {name: shape for stage in stages for name, (shape, _) in weights_of(stage.modules).items()})


def infos_of(rank: int, world_size: int, layout: Layout) -> Iterator[ShardInfo]:
    fsdp = world_size // (PP * TP)
    for name, (shape, tp_dim) in weights_of(layout.stages[rank // (fsdp * TP)].modules).items():
        offsets, sizes = [0] * len(shape), list(shape)
        for dim, index, count in ((tp_dim, rank % TP, TP), (0, rank // TP % fsdp, fsdp)):
            if dim is not None:
                full = math.ceil(sizes[dim] / count)
                offsets[dim] += index * full
                sizes[dim] = min(full, sizes[dim] - index * full)
        box = shape, tuple(offsets), tuple(sizes)
        yield ShardInfo(name, Kind.PARAMETER, 0, torch.float32, *box)
        for slot, form in (("step", ((), (), ())), ("exp_avg", box), ("exp_avg_sq", box)):
            yield ShardInfo(f"{STATE_PREFIX}{name}.{slot}", Kind.OPTIMIZER, 0, torch.float32, *form, name)
        for setting in SETTINGS:
            yield ShardInfo(f"{GROUPS_PREFIX}{name}.{setting}", Kind.OPTIMIZER, parameter=name)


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


def measure_ours(world_size: int, layers: int) -> Cost:
    layout = llama_layout(layers)
    infos = [list(infos_of(rank, world_size, layout)) for rank in range(world_size)]
    ranks, shards = Coordinator(infos, layout), shards_for(infos[0])
    auditor, before = Auditor(ranks), peak_bytes()
    planning, assignment = timed(lambda: auditor.check_names(shards, layout))
    assignments: list[Assignment] = auditor.plan.assignments if auditor.plan else []
    per_stage = world_size // PP
    for first in range(0, world_size, per_stage):
        held = shards_for(infos[first])
        ranks.fingerprints += [take_fingerprints(held, own) for own in assignments[first : first + per_stage]]
    comparing, _ = timed(lambda: check_agreement(ranks, shards, assignment, auditor.plan))

    def again() -> None:
        check_agreement(ranks, shards, auditor.check_names(shards, layout), auditor.plan)

    repeated = statistics.median(timed(again)[0] for _ in range(REPEATS))
    writes = sum(len(own.write) for own in assignments)
    return Cost(planning + comparing, repeated, peak_bytes() - before, sum(map(len, infos)), writes)


def write_item(info: ShardInfo, properties: TensorProperties) -> WriteItem:
    if info.dtype is None:
        return WriteItem(MetadataIndex(info.name), WriteItemType.BYTE_IO)
    chunk = ChunkStorageMetadata(torch.Size(info.offsets), torch.Size(info.sizes))
    data = TensorWriteData(chunk, properties, torch.Size(info.shape))
    kind = WriteItemType.SHARD if info.shape else WriteItemType.TENSOR
    return WriteItem(MetadataIndex(info.name, chunk.offsets), kind, tensor_data=data)


def measure_stock(world_size: int, layers: int) -> Cost:
    layout, properties, plans = llama_layout(layers), TensorProperties(torch.float32), []
    for rank in range(world_size):
        items = [write_item(info, properties) for info in infos_of(rank, world_size, layout)]
        paths = {item.index.fqn: (item.index.fqn,) for item in items}
        plans.append(SavePlan(items, planner_data=paths))
    before = peak_bytes()
    seconds, (planned, _) = timed(lambda: DefaultSavePlanner().create_global_plan(plans))
    entries, writes = (sum(len(plan.items) for plan in side) for side in (plans, planned))
    return Cost(seconds, math.nan, peak_bytes() - before, entries, writes)


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    started = time.process_time()
    result = action()
    return time.process_time() - started, result


def peak_bytes() -> int:
    gc.collect()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(measure: Callable[[int, int], Cost], world_size: int, layers: int) -> Cost:
    """A process's peak memory never falls, so each measurement needs its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(measure, world_size, layers).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[128, 256, 512, 1024], help="multiples of 64")
    parser.add_argument("--layers", type=int, default=LAYERS, help="fewer make a quick run")
    options = parser.parse_args()
    if any(size <= 0 or size % (PP * TP) for size in options.ranks) or options.layers < PP - 2:
        parser.error(f"--ranks takes multiples of {PP * TP}, and --layers at least {PP - 2}")
    print(f"{options.layers} layers, torch {torch.__version__}, Python {platform.python_version()}\n")
    print("| Ranks | Entries | Stock, first | Ours, first | Ours, repeated | Stock, memory | Ours, memory |")
    print("|" + "---:|" * 7)
    for size in options.ranks:
        stock, ours = (in_new_process(measure, size, options.layers) for measure in (measure_stock, measure_ours))
        if (ours.entries, ours.writes) != (stock.entries, stock.writes):
            sys.exit(f"The two sides did not plan the same save: {ours} against {stock}.")
        times = f"{stock.first_seconds:.2f} s | {ours.first_seconds:.2f} s | {ours.repeated_seconds * 1e3:.1f} ms"
        memory = f"{stock.peak_bytes / 1e6:,.0f} MB | {ours.peak_bytes / 1e6:,.0f} MB"
        print(f"| {size:,} | {ours.entries:,} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
