"""Compare `stagewise plan`'s peak_bytes with the peak that a real job reaches on the CPU.

    python benchmarks/memory.py                         # a job for each kind of layout
    python benchmarks/memory.py --training.seq_len 512  # one job, with these flags

The measured peak is the largest sum of live allocations that torch's profiler records, from the trainer's
construction to its last step. The job's ranks import this file to take it. The exit status is 1 if an
estimate is off by more than 15%.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

from torchtitan.stagewise.parallel.estimate import estimate_job
from torchtitan.stagewise.trainer import StagewiseTrainer

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / "train_configs" / "debug_model.toml"
COMMON = (
    "--model.name small --training.steps 2 --training.seq_len 128 --checkpoint.enable false "
    "--metrics.enable_tensorboard false --experimental.custom_import benchmarks.memory"
)
BFLOAT16 = "--training.mixed_precision_param bfloat16"
NO_PP = "--parallelism.pipeline_parallel_degree 1"
JOBS = {
    "1F1B": "",
    "1F1B, bfloat16, recomputed": f"{BFLOAT16} --activation_checkpoint.mode full",
    "GPipe": "--parallelism.pipeline_parallel_schedule GPipe",
    "Interleaved1F1B": "--parallelism.pipeline_parallel_schedule Interleaved1F1B",
    "ZBVZeroBubble": "--parallelism.pipeline_parallel_schedule ZBVZeroBubble",
    "One process": NO_PP,
    "FSDP, bfloat16": f"{NO_PP} --parallelism.data_parallel_shard_degree 2 {BFLOAT16}",
    "TP": f"{NO_PP} --parallelism.tensor_parallel_degree 2",
    "PP x FSDP": "--parallelism.data_parallel_shard_degree 2",
}


def measured_and_estimated(flags: Sequence[str]) -> list[tuple[int, int]]:
    """The peak bytes of each pipeline rank."""
    flags = [*COMMON.split(), *flags]
    ranks = estimate_job(str(CONFIG), flags).ranks
    with tempfile.TemporaryDirectory() as folder:
        variables = {"RECORD_PEAKS": "1", "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        variables["PYTHON"] = os.environ.get("PYTHON", sys.executable)
        command = [ROOT / "run_llama_train.sh", *flags]
        subprocess.run(command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
        return [(int(Path(folder, f"peak-{rank.rank * rank.devices}").read_text()), rank.peak_bytes) for rank in ranks]


def register_small_model() -> None:
    """Most CPUs are very slow in bfloat16. Its activations outweigh its state, so they are what is compared."""
    spec = get_train_spec("llama3")
    small = dataclasses.replace(spec.model_args["debugmodel"], dim=64, n_heads=4, n_layers=4)
    register_train_spec("small", dataclasses.replace(spec, model_args={"debugmodel": small}))


def record_peaks() -> None:
    """Make each rank write its peak to ``peak-<rank>``."""
    construct, train = StagewiseTrainer.__init__, StagewiseTrainer.train
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)

    def construct_profiled(trainer: StagewiseTrainer, *arguments: Any) -> None:
        profiler.start()
        construct(trainer, *arguments)

    def train_and_write(trainer: StagewiseTrainer) -> None:
        train(trainer)
        profiler.stop()
        live = peak = 0
        for event in sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
            if event.name() == "[memory]":
                live += event.nbytes()
                peak = max(peak, live)
        Path(f"peak-{dist.get_rank()}").write_text(str(peak))

    StagewiseTrainer.__init__, StagewiseTrainer.train = construct_profiled, train_and_write


def main() -> int:
    jobs = {"The job": sys.argv[1:]} if sys.argv[1:] else {name: flags.split() for name, flags in JOBS.items()}
    worst = 0.0
    for name, flags in jobs.items():
        for rank, (measured, estimated) in enumerate(measured_and_estimated(flags)):
            sizes = f"measured {measured / 1e6:7.1f} MB  estimated {estimated / 1e6:7.1f} MB"
            print(f"{name:28} rank {rank}  {sizes}  {estimated / measured - 1:+.1%}", flush=True)
            worst = max(worst, abs(estimated / measured - 1))
    return int(worst > 0.15)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    sys.exit(main())
else:
    register_small_model()
    if os.environ.get("RECORD_PEAKS"):
        record_peaks()
