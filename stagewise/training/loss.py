"""The loss of one call: each microbatch's own, weighed by its share of the batch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stagewise.errors import ConfigError
from stagewise.training.counting import INCONSISTENT, Weights
from stagewise.training.links import Message
from stagewise.training.logits.deferred import deferring_logits
from stagewise.training.loss_observer import LossObserver
from stagewise.training.microbatches import Batch
from stagewise.training.randomness import Draws
from stagewise.training.runner import Runner

LossFunction = Callable[[Any, Batch], torch.Tensor]


class BatchLoss:
    """``forward`` is what the schedule runs. On the last stage it goes on to the loss, which adds to ``total``."""

    def __init__(
        self,
        runner: Runner,
        microbatches: Sequence[Batch],
        weights: Weights,
        draws: Draws,
        function: LossFunction | None,
    ) -> None:
        self._runner, self._microbatches, self._weights = runner, microbatches, weights
        self._draws, self._function = draws, function
        self._shares: list[torch.Tensor] = []
        self._has_gradient = False

    def total(self) -> torch.Tensor:
        """The batch's loss, on every rank. As in the unsplit model, a mean over no item at all is NaN."""
        ranks, weights = self._runner.ranks, self._weights
        own = [torch.nan if weights.is_empty else float(sum(self._shares)), weights.excess, self._has_gradient]
        loss, excess, has_gradient = ranks.sum([0.0] * len(own) if ranks.tp_rank else own)
        if abs(excess) > 1e-6:  # The replicas saw different batches, and took the loss for different ones.
            raise ConfigError(INCONSISTENT)
        if torch.is_grad_enabled() and not has_gradient:
            raise ConfigError("The loss depends on no weight that trains. Unfreeze some, or call evaluate().")
        return torch.tensor(loss, dtype=torch.float32, device=ranks.device)

    def forward(self, stage: int, number: int, received: Message) -> Message:
        runner, stages = self._runner, self._runner.stages
        microbatch = stages.on_device(self._microbatches[number])
        with runner.computing(self._draws, stage, number):
            if stage < runner.last_stage.index:
                return stages.call(stage, stages.keywords(microbatch), received)
            observer = self._weights.observer(microbatch)
            with deferring_logits(stages.head), observer or contextlib.nullcontext():
                loss = self._loss_of(stages.call(stage, stages.keywords(microbatch), received), microbatch, observer)
        weight = self._weights.weigh(number, self._microbatches[number], observer)
        if weight:  # Otherwise the loss is a mean over nothing.
            whole = loss.detach().full_tensor() if isinstance(loss, DTensor) else loss.detach()  # type: ignore[attr-defined]
            self._shares.append(whole.double() * weight)
        self._has_gradient |= loss.requires_grad
        is_needed = loss.requires_grad and (weight or runner.replicas.is_in_lockstep)
        return Message(tensors=[loss * weight] if is_needed else [])

    def _loss_of(self, output: Any, microbatch: Batch, observer: LossObserver | None) -> torch.Tensor:
        loss: Any
        if self._function is not None:
            loss = (
                observer.apply(self._function, output, microbatch) if observer else self._function(output, microbatch)
            )
        else:
            loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
            loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
        if self._function is None:
            raise ConfigError(
                "The model's output has no loss. Put the labels in the batch, or give the Pipeline "
                "loss=lambda output, microbatch: ..."
            )
        what = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"loss must return one number as a tensor, the microbatch's mean, and returned {what}.")
