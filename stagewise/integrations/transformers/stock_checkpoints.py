"""Going on from a checkpoint of the stock trainer, whose files hold the whole model and number its parameters."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_pt_utils import safe_globals

from stagewise import ConfigError, Pipeline
from stagewise.integrations.transformers.models import Groups, own_members

_WEIGHTS = ("model*.safetensors", "adapter_model.safetensors")
_OTHER_FILES = ("*config.json", "model.safetensors.index.json", OPTIMIZER_NAME, SCHEDULER_NAME, "rng_state*.pth")


def is_stock_checkpoint(folder: Path) -> bool:
    has_weights = any(any(folder.glob(pattern)) for pattern in _WEIGHTS)
    return has_weights and (folder / TRAINER_STATE_NAME).exists() and not (folder / "stagewise.json").exists()


def delete_stock_files(folder: Path) -> None:
    """Once ours is committed over it. ``from_pretrained`` would still load the weights of the run before."""
    for pattern in (*_WEIGHTS, *_OTHER_FILES):
        for file in folder.glob(pattern):
            file.unlink()


def load_stock_state(folder: Path, pipeline: Pipeline, optimizer: Optimizer, groups: Groups) -> dict[str, Any]:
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
