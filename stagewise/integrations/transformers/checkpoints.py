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

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_pt_utils import safe_globals

import stagewise
from stagewise import CheckpointNotFoundError, ConfigError, CorruptCheckpointError, NonFiniteError, Pipeline
from stagewise.checkpoint import Collectives, open_store
from stagewise.integrations.transformers.models import Groups, own_members

logger = logging.getLogger("stagewise")

_STOCK_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors")
_STOCK_FILES = ("*config.json", "model.safetensors.index.json", OPTIMIZER_NAME, SCHEDULER_NAME, "rng_state*.pth")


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
            _delete_stock_files(folder)
            _write_trainer_state(folder, extra["trainer_state"])


def load(folder: Path, pipeline: Pipeline, optimizer: Optimizer, whole_groups: Callable[[], Groups]) -> dict[str, Any]:
    """Return the ``extra`` of ``save``. The stock trainer numbers its parameters as in ``whole_groups``."""
    if _is_stock_checkpoint(folder):
        stagewise.load_pretrained(folder, model=pipeline)
        with Collectives().all_or_none("reading the stock trainer's state"):
            return _load_stock_state(folder, pipeline, optimizer, whole_groups())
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


def load_weights(folder: Path, pipeline: Pipeline) -> None:
    (stagewise.load_pretrained if _is_stock_checkpoint(folder) else stagewise.load)(folder, model=pipeline)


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


def _is_stock_checkpoint(folder: Path) -> bool:
    """It is collective: all ranks go by what the coordinator sees."""
    has_weights = any(any(folder.glob(pattern)) for pattern in _STOCK_WEIGHTS)
    is_stock = has_weights and (folder / TRAINER_STATE_NAME).exists() and not (folder / "stagewise.json").exists()
    return Collectives().broadcast(is_stock)


def _delete_stock_files(folder: Path) -> None:
    """Once ours is committed over it. ``from_pretrained`` would still load the weights of the run before."""
    for pattern in (*_STOCK_WEIGHTS, *_STOCK_FILES):
        for file in folder.glob(pattern):
            file.unlink()


def _load_stock_state(folder: Path, pipeline: Pipeline, optimizer: Optimizer, groups: Groups) -> dict[str, Any]:
    """Load this rank's share of the optimizer's state, and return the rest as our checkpoints' ``extra`` has it."""
    extra: dict[str, Any] = {}
    if (folder / OPTIMIZER_NAME).exists():
        _load_optimizer(folder / OPTIMIZER_NAME, pipeline, optimizer, groups)
        extra["scheduler"] = _read(folder / SCHEDULER_NAME)
    for name in (f"rng_state_{pipeline.dp_rank}.pth", "rng_state_0.pth", "rng_state.pth"):
        if (folder / name).exists():
            return extra | {"random": {"0": {"save": _read(folder / name)}}}
    return extra


def _load_optimizer(file: Path, pipeline: Pipeline, optimizer: Optimizer, groups: Groups) -> None:
    saved = _read(file)
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != [len(names) for names in groups]:
        raise ConfigError(
            f"{file} has groups of {sizes} parameters, and this run {[len(names) for names in groups]}. "
            "Train the same parameters as the run that wrote it."
        )
    places = {}
    for group, members in zip(saved["param_groups"], own_members(groups, pipeline), strict=True):
        for position, parameter in members.items():
            places[parameter] = group, group["params"][position]
    state, settings = {}, []
    for live in optimizer.param_groups:
        group, numbers = live, []
        for parameter in live["params"]:
            group, number = places[parameter]
            numbers.append(number)
            if slots := saved["state"].get(number):
                state[number] = {slot: _placed_like(parameter, value) for slot, value in slots.items()}
        settings.append({**group, "params": numbers})
    optimizer.load_state_dict({"state": state, "param_groups": settings})


def _placed_like(parameter: nn.Parameter, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(parameter, DTensor) and value.shape == parameter.shape:
        value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return value.clone()


def _read(file: Path) -> Any:
    """Mapped, so that a rank reads only the tensors that it takes."""
    with safe_globals():
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
