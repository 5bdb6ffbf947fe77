"""Imported by a job under test. It writes out each rank's live tensors just before the launch's first step."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import tests.integration.training.small_models  # noqa: F401 (A job has only one custom import.)
from torchtitan.stagewise.trainer import StagewiseTrainer

_train_step = StagewiseTrainer.train_step


def _record_then_step(trainer, batches):
    StagewiseTrainer.train_step = _train_step
    live = {}
    for part, optimizer in zip(trainer.model_parts, trainer.optimizers, strict=True):
        live |= part.state_dict()
        for name, parameter in part.named_parameters(remove_duplicate=False):
            live |= {f"optimizer.state.{name}.{slot}": v for slot, v in optimizer.state.get(parameter, {}).items()}
    whole = {
        name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""): (
            value.full_tensor() if isinstance(value, DTensor) else value
        ).cpu()
        for name, value in live.items()
    }
    torch.save(whole, f"live-{trainer.step - 1}-{dist.get_rank()}.pt")
    return _train_step(trainer, batches)


StagewiseTrainer.train_step = _record_then_step
