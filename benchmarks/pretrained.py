"""load_pretrained and save_pretrained on stages, beside transformers' own in one process: time, and memory per rank.

    torchrun --nproc-per-node 2 benchmarks/pretrained.py --gigabytes 8 --folder /scratch

The model is a bfloat16 Llama, or with --experts a Mixtral, of Llama-3-8B's width and as many layers as the size allows.
transformers gets every core, and each rank its share. Exits 1 if a rank needs more memory than its stage, the largest
tensor and 256 MB.
"""

import argparse
import ctypes
import gc
import logging
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import stagewise
from checkpoint_benchmark.measuring import evict, peak_memory, remove, start_watching_memory

ALLOWANCE = 256e6
PAGE_BYTES = 4096
CORES = len(os.sched_getaffinity(0))


def on_meta(config: Any, dtype: str = "bfloat16") -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def write_source(folder: Path, gigabytes: float, experts: int) -> None:
    width = 4096 if gigabytes >= 4 else 1024
    sizes = {"hidden_size": width, "num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    sizes |= {"vocab_size": 32 * width if gigabytes >= 4 else 32_000, "intermediate_size": 7 * width // 2}
    sizes |= {"num_local_experts": experts, "intermediate_size": width // 2} if experts else {}

    def build(layers: int) -> Any:
        family = "mixtral" if experts else "llama"
        return on_meta(AutoConfig.for_model(family, num_hidden_layers=layers, dtype="bfloat16", **sizes))

    one, two = (2 * build(layers).num_parameters() for layers in (1, 2))
    model = build(max(2, 1 + round((gigabytes * 1e9 - one) / (two - one)))).to_empty(device="cpu")
    noise = torch.randn(1 << 20).bfloat16()
    for parameter in model.parameters():
        for piece in parameter.data.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])
    model.save_pretrained(folder, max_shard_size="5GB")


class Benchmark:
    def __init__(self, folder: Path, shard_degree: int, dtype: str) -> None:
        self.dtype = dtype
        self.source, self.out = folder / "source", folder / "out"
        shape = (dist.get_world_size() // shard_degree, shard_degree)
        self.mesh = init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp"))
        self.samples: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.over_limit, self.limits = False, ""

    def measure(self, case: str, action: Callable[[], object], baseline: int) -> float:
        """Record the slowest rank's seconds and the hungriest rank's peak. Return this rank's peak."""
        dist.barrier()
        start_watching_memory()
        started = time.perf_counter()
        action()
        own = torch.tensor([time.perf_counter() - started, peak := peak_memory() - baseline], dtype=torch.float64)
        dist.all_reduce(own, dist.ReduceOp.MAX)
        self.samples[case].append((own[0].item(), own[1].item()))
        return peak

    def run_ours(self, cache: str) -> None:
        torch.set_num_threads(max(1, CORES // dist.get_world_size()))
        model = on_meta(AutoConfig.from_pretrained(self.source), self.dtype)
        layout = stagewise.plan_stages(model, self.mesh["pp"].size())
        (part,) = stagewise.split_model(model, layout, self.mesh["pp"].get_local_rank())
        if self.mesh["dp"].size() > 1:
            fully_shard(part, mesh=self.mesh["dp"])
        stage = sum(parameter.nbytes for parameter in part.parameters()) / self.mesh["dp"].size()
        limit = stage + max(parameter.nbytes for parameter in model.parameters()) + ALLOWANCE

        baseline = self.prepare(cache)
        load = partial(stagewise.load_pretrained, self.source, model=part, layout=layout)
        peaks = [self.measure("materialize | Stagewise", lambda: stagewise.materialize(part, "cpu"), baseline)]
        peaks.append(self.measure(f"Load, {cache} | Stagewise", load, baseline))
        if cache == "cached":
            save = partial(stagewise.save_pretrained, self.out, model=part, layout=layout)
            peaks.append(self.measure("Save | Stagewise, until on disk", save, baseline))
        self.over_limit |= max(peaks) > limit
        self.limits = f"stage {stage / 1e6:.0f} MB, peak {max(peaks) / 1e6:.0f} MB, limit {limit / 1e6:.0f} MB"

    def run_theirs(self, cache: str) -> None:
        torch.set_num_threads(CORES)
        models = []

        def load() -> None:
            models.append(AutoModelForCausalLM.from_pretrained(self.source, dtype=self.dtype))
            for parameter in models[0].parameters():  # It maps the files, and reads a page when that is first used.
                parameter.data.view(-1)[:: PAGE_BYTES // parameter.itemsize].sum()

        def own_the_weights() -> None:
            for parameter in models[0].parameters():  # As the first optimizer step does, which copies every page.
                parameter.data.view(-1)[:: PAGE_BYTES // parameter.itemsize].mul_(1)

        def on_first(case: str, action: Callable[[], object]) -> None:
            self.measure(case, action if dist.get_rank() == 0 else lambda: None, baseline)

        def add_up(first: str, second: str) -> None:
            seconds, peak = self.samples[second].pop()
            self.samples[second].append((self.samples[first][-1][0] + seconds, peak))

        baseline = self.prepare(cache)
        on_first(mapped := f"Load, {cache} | transformers, until every page is mapped", load)
        on_first(writable := f"Load, {cache} | transformers, until every page is writable", own_the_weights)
        add_up(mapped, writable)
        if cache == "cached":
            on_first(saved := "Save | transformers, until it returns", lambda: models[0].save_pretrained(self.out))
            on_first(synced := "Save | transformers, until on disk", os.sync)
            add_up(saved, synced)

    def prepare(self, cache: str) -> int:
        """Set the page cache up, and return this process's memory without any weights."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        remove(self.out)
        if dist.get_rank() == 0 and cache == "cold":
            evict(self.source)
        elif dist.get_rank() == 0:
            buffer = bytearray(1 << 24)
            for file in self.source.iterdir():
                with file.open("rb", buffering=0) as opened:
                    while opened.readinto(buffer):
                        pass
        return start_watching_memory()

    def table(self) -> str:
        lines = ["| Case | Contender | Median, s | Range, s | Peak of a process, MB |", "|---" * 5 + "|"]
        for case, samples in sorted(self.samples.items()):
            times, peak = [seconds for seconds, _ in samples], max(peak for _, peak in samples)
            spread = f"{min(times):.2f}-{max(times):.2f}"
            lines.append(f"| {case} | {statistics.median(times):.2f} | {spread} | {peak / 1e6:.0f} |")
        return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=1.0, help="the model's size; twice that is written")
    parser.add_argument("--experts", type=int, default=0, help="per layer")
    parser.add_argument("--shard-degree", type=int, default=1, help="ranks that share a stage, under FSDP")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"], help="of the loaded model")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="where the files go; by default the temporary folder")
    options = parser.parse_args()
    logging.getLogger("stagewise").setLevel(logging.ERROR)  # The model has no tokenizer.
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory(dir=options.folder) as own_folder:
        dist.broadcast_object_list(folder := [own_folder])
        benchmark = Benchmark(Path(folder[0]), options.shard_degree, options.dtype)
        if dist.get_rank() == 0:
            write_source(benchmark.source, options.gigabytes, options.experts)
        dist.barrier()
        for _ in range(options.repeats):
            for cache in ("cold", "cached"):
                benchmark.run_theirs(cache)
                benchmark.run_ours(cache)
        dist.all_gather_object(results := [None] * dist.get_world_size(), (benchmark.limits, benchmark.over_limit))
        if dist.get_rank() == 0:
            size = sum(file.stat().st_size for file in benchmark.source.iterdir())
            print(f"{size / 1e9:.2f} GB, {dist.get_world_size()} ranks, {CORES} cores\n\n{benchmark.table()}\n")
            for rank, (limits, over) in enumerate(results):
                print(f"Rank {rank}: {limits}{', EXCEEDED in some run' if over else ''}")
    dist.destroy_process_group()
    return int(benchmark.over_limit)


if __name__ == "__main__":
    sys.exit(main())
