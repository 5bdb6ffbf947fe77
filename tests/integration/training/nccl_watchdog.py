"""Imported by a job under test. On gloo, it does with the store what NCCL's watchdog does, and fails step 2 once."""

import os
from pathlib import Path

import torch.distributed as dist

import tests.integration.training.small_models  # noqa: F401 (A job has only one custom import.)
from torchtitan.stagewise.trainer import StagewiseTrainer

_train_step = StagewiseTrainer.train_step


def _watched(trainer, batches):
    store = dist.distributed_c10d._get_default_store()._underlying_non_prefix_store
    if store.check(["exception_dump"]):
        os.abort()
    _train_step(trainer, batches)
    if trainer.step == 2 and dist.get_rank() == 1 and not Path("failed").exists():
        Path("failed").touch()
        store.set("exception_dump", "1")
        os._exit(1)


StagewiseTrainer.train_step = _watched
