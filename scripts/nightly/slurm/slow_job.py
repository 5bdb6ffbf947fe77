"""Imported by the job: a small Llama whose steps and saves take time, as a large one's do, but hardly any CPU.

A file called ``crash`` in the job's folder kills the last rank at its next step.
"""

import os
import signal
import time
from pathlib import Path
from typing import Any

from torchtitan.models.llama3 import TransformerModelArgs, llama3_args

from stagewise import Checkpointer
from torchtitan.stagewise.trainer import StagewiseTrainer

STEP_SECONDS = 1
SAVE_SECONDS = 5

_train_step, _save = StagewiseTrainer.train_step, Checkpointer.save


def _slow_step(trainer: StagewiseTrainer, batches: Any) -> None:
    crash = Path(trainer.job_config.job.dump_folder) / "crash"
    if os.environ["RANK"] == "1" and crash.exists():
        crash.unlink()
        signal.raise_signal(signal.SIGKILL)
    time.sleep(STEP_SECONDS)
    _train_step(trainer, batches)


def _slow_save(*arguments: Any, **options: Any) -> Any:
    time.sleep(SAVE_SECONDS)
    return _save(*arguments, **options)


llama3_args["small"] = TransformerModelArgs(dim=32, n_layers=2, n_heads=2, vocab_size=2048, multiple_of=8)
if "SLURM_JOB_ID" in os.environ:
    StagewiseTrainer.train_step, Checkpointer.save = _slow_step, _slow_save
