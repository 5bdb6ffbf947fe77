"""Imported by a job under test. It writes out each rank's live tensors just before the launch's first step."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchtitan.train import Trainer

import tests.integration.training.small_models  # noqa: F401 (A job has only one custom import.)
from torchtitan.stagewise.trainer import StagewiseTrainer

_STEPS = {kind: kind.train_step for kind in (Trainer, StagewiseTrainer)}


def _record_then_step(trainer, batches):
    step = type(trainer).train_step = _STEPS[type(trainer)]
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
    return step(trainer, batches)


Trainer.train_step = StagewiseTrainer.train_step = _record_then_step
