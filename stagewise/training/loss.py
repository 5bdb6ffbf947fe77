"""The loss of one call: each microbatch's own, weighed by its share of the batch."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stagewise.errors import ConfigError
from stagewise.training.counting import Weights
from stagewise.training.links import Message
from stagewise.training.microbatches import Batch
from stagewise.training.randomness import Draws
from stagewise.training.runner import Runner

LossFunction = Callable[[Any, Batch], torch.Tensor]


class BatchLoss:
    """``forward`` is what the schedule runs. On the last stage it goes on to the loss, and adds that to ``value``."""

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

    @property
    def value(self) -> float:
        """This rank's share. As in the unsplit model, a mean over no item at all is NaN."""
        if self._runner.ranks.tp_rank:
            return 0.0
        return torch.nan if self._weights.is_empty else float(sum(self._shares))

    def forward(self, stage: int, number: int, received: Message) -> Message:
        runner, stages = self._runner, self._runner.stages
        microbatch, is_last = stages.on_device(self._microbatches[number]), stage == runner.last_stage.index
        observer = self._weights.observer(microbatch) if is_last else None
        with runner.computing(self._draws, stage, number), observer or contextlib.nullcontext():
            output = stages.call(stage, stages.keywords(microbatch), received)
            if not is_last:
                return output
            loss = _loss_in(output) if self._function is None else _checked(self._function(output, microbatch))
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise ConfigError("The loss depends on no weight that trains. Unfreeze some, or call evaluate().")
        weight = self._weights.weigh(number, self._microbatches[number], observer)
        if weight:  # Otherwise the loss is a mean over nothing.
            whole = loss.detach().full_tensor() if isinstance(loss, DTensor) else loss.detach()  # type: ignore[attr-defined]
            self._shares.append(whole.double() * weight)
        return Message(tensors=[loss * weight] if weight or runner.replicas.is_in_lockstep else [])


def _loss_in(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ConfigError(
            "The model's output has no loss. Put the labels in the batch, or give the Pipeline "
            "loss=lambda output, microbatch: ..."
        )
    return _checked(loss)


def _checked(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        what = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise ConfigError(f"loss must return one number as a tensor, the microbatch's mean, and returned {what}.")
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))
