"""What each rank runs: read the job, build the trainer, train."""

import os
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from stagewise import Watchdog
from stagewise.checkpoint import hand_over_snapshots
from stagewise.errors import ConfigError, StagewiseError
from torchtitan.stagewise.config import JobConfig, load_config, run_folder
from torchtitan.stagewise.launch import console
from torchtitan.stagewise.launch.assignment import Assignment
from torchtitan.stagewise.launch.preflight import check_job
from torchtitan.stagewise.patches.device import gpu_count
from torchtitan.stagewise.trainer import StagewiseTrainer


def main(argv: Sequence[str] | None = None) -> None:
    """Run this rank. An error of ours ends the process with one message and no traceback."""
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except StagewiseError as error:
        status = console.report(error)
        sys.stdout.flush()
        os._exit(status)  # Tearing process groups down in order could wait for ranks that are gone.


def _run(argv: Sequence[str]) -> None:
    console.set_up_logging(int(os.environ.get("LOCAL_RANK", 0)), on_cpu=not gpu_count())
    assignment = Assignment.from_environment()
    config = load_config(argv, assignment.changes)
    if "LOCAL_RANK" not in os.environ:
        raise ConfigError("start this module with torchrun: torchrun --nproc-per-node 2 -m torchtitan.stagewise.train")
    if assignment.staying_ranks:
        _hand_over(config, assignment.staying_ranks)
        return
    config.metrics.disable_color_printing |= not sys.stdout.isatty()
    check_job(config, int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    trainer = StagewiseTrainer(config, assignment.global_batch)
    try:
        if config.checkpoint.create_seed_checkpoint:
            trainer.checkpointer.save_seed()
        else:
            trainer.train()
    finally:
        trainer.close()
    dist.destroy_process_group()


def _hand_over(config: JobConfig, staying_ranks: int) -> None:
    dist.init_process_group("gloo", timeout=timedelta(seconds=config.checkpoint.timeout_seconds))
    with Watchdog(timedelta(seconds=config.comm.train_timeout_seconds)):
        hand_over_snapshots(run_folder(config), config.checkpoint.local_folder, staying_ranks)
    dist.destroy_process_group()
