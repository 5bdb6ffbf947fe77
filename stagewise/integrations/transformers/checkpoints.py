"""A run's ``checkpoint-N`` folders. Each is one of ours, which holds the trainer's state too, or the stock trainer's.

``trainer_state.json`` is a copy for the stock trainer's code and for other readers. It is written after the commit, and
again by a resume if a kill came in between.
"""

import logging
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from transformers.trainer import TRAINER_STATE_NAME

import stagewise
from stagewise import CheckpointNotFoundError, CorruptCheckpointError, NonFiniteError, Pipeline
from stagewise.checkpoint import Collectives, open_store
from stagewise.integrations.transformers.stock_checkpoints import delete_stock_files

logger = logging.getLogger("stagewise")


def step_folders(run: Path) -> dict[int, Path]:
    """Finished or not, oldest first."""
    found = {}
    for folder in run.glob("checkpoint-*"):
        if (match := re.fullmatch(r"checkpoint-([0-9]+)", folder.name)) and folder.is_dir():
            found[int(match[1])] = folder
    return dict(sorted(found.items()))


def save(folder: Path, pipeline: Pipeline, optimizer: Optimizer | None, extra: Mapping[str, Any]) -> None:
    """``extra["trainer_state"]`` is the text of ``trainer_state.json``, and only the coordinator gives it."""
    world = Collectives()
    trained = [each.to_local() if isinstance(each, DTensor) else each for each in pipeline.parameters()]
    if world.max(any(not weight.isfinite().all() for weight in trained if weight.requires_grad)):
        raise NonFiniteError(
            f"The weights have diverged to NaN or infinity, so {folder} was not saved, and no checkpoint was deleted. "
            "Resume the last one with a lower learning rate."
        )
    stagewise.save(folder, model=pipeline, optimizer=optimizer, extra=extra)
    with world.coordinator_decides("writing the trainer's state"):
        if world.is_coordinator:
            delete_stock_files(folder)
            _write_trainer_state(folder, extra["trainer_state"])


def load(folder: Path, pipeline: Pipeline, optimizer: Optimizer | None) -> dict[str, Any]:
    """Load one of ours, and return its ``extra``."""
    report = stagewise.load(folder, model=pipeline, optimizer=optimizer, require_optimizer=False)
    if "trainer_state" not in report.extra:
        raise CheckpointNotFoundError(
            f"{folder} is no checkpoint of this trainer. To start from its weights, call "
            "stagewise.load(folder, model=trainer.pipeline) before train()."
        )
    Collectives().on_coordinator(
        "writing the trainer's state", lambda: _write_trainer_state(folder, report.extra["trainer_state"])
    )
    return report.extra


def load_newest(run: Path, load_folder: Callable[[Path], None]) -> Path:
    """Pass over the saves that never finished, and those that are damaged. Return the folder that was loaded."""
    world, damaged = Collectives(), []
    for folder in reversed(world.on_coordinator("listing the checkpoints", lambda: _finished(run))):
        try:
            load_folder(folder)
            return folder
        except CorruptCheckpointError as error:
            damaged.append(f"\n  {error}")
            if world.is_coordinator:
                logger.error("%s is DAMAGED and cannot be resumed: %s", folder, error)
    if damaged:
        raise CorruptCheckpointError(f"no checkpoint in {run} can be loaded:{''.join(damaged)}")
    raise CheckpointNotFoundError(f"{run} holds no checkpoint. To start a run, leave resume_from_checkpoint out.")


def delete_expired(run: Path, newest: int, limit: int | None, best: str | None) -> None:
    """As in the stock trainer, the newest and the best always stay. Later steps are not this run's to delete."""
    folders = step_folders(run)
    if later := [folder for step, folder in folders.items() if step > newest and _is_finished(folder)]:
        logger.warning("%s is ahead of this run, and resume_from_checkpoint=True would take it. Move it.", later[-1])
    if not limit or limit < 0:
        return
    kept = {folders[newest]}
    earlier = [folder for step, folder in folders.items() if step < newest]
    kept.update(folder for folder in earlier if best and folder.resolve() == Path(best).resolve())
    for folder in reversed(earlier):
        if len(kept) < limit and _is_finished(folder):
            kept.add(folder)
        if folder not in kept:
            shutil.rmtree(folder, ignore_errors=True)


def _finished(run: Path) -> list[Path]:
    return [folder for folder in step_folders(run).values() if _is_finished(folder)]


def _is_finished(folder: Path) -> bool:
    return (folder / "stagewise.json").exists() or (folder / TRAINER_STATE_NAME).exists()


def _write_trainer_state(folder: Path, text: str) -> None:
    store = open_store(folder)
    if store.read(TRAINER_STATE_NAME) != text.encode():
        store.put(TRAINER_STATE_NAME, text.encode())
