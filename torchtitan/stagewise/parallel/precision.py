"""Mixed precision where FSDP does not provide it, and a loss that never holds all logits in float32."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torchtitan.components.loss import build_cross_entropy_loss
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.protocols.train_spec import LossFunction, TrainSpec

from torchtitan.stagewise.config import JobConfig

LOGITS_PER_CHUNK = 2**26


def autocast_forward(part: nn.Module, config: JobConfig, device_type: str) -> None:
    """Compute in ``mixed_precision_param``. Weights, their gradients and the optimizer state stay in float32."""
    training = config.training
    if training.dtype == "float32" and training.mixed_precision_param != "float32":
        # The cache would hold a copy of all of the stage's weights, even of layers that will be recomputed.
        autocast = torch.autocast(device_type, TORCH_DTYPE_MAP[training.mixed_precision_param], cache_enabled=False)
        part.forward = autocast(part.forward)


def build_loss(spec: TrainSpec, config: JobConfig, **options: object) -> LossFunction:
    """The spec's loss. Upstream's cross-entropy, which makes three float32 copies of the logits, runs in chunks."""
    loss_fn = spec.build_loss_fn(config, **options)
    compiled = config.compile.enable and "loss" in config.compile.components
    if spec.build_loss_fn is not build_cross_entropy_loss or compiled:
        return loss_fn

    def chunked(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if isinstance(logits, DTensor) or logits.numel() <= LOGITS_PER_CHUNK:
            return loss_fn(logits, labels)
        tokens = max(1, LOGITS_PER_CHUNK // logits.shape[-1])
        losses = []
        for some_logits, their_labels in zip(
            logits.flatten(0, 1).split(tokens), labels.flatten().split(tokens), strict=True
        ):
            losses.append(checkpoint(loss_fn, some_logits[None], their_labels[None], use_reentrant=False))
        return torch.stack(losses).sum()

    return chunked
