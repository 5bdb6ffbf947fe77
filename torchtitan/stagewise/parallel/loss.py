"""A job's loss: its spec's sum over the tokens, and what its model adds to that."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torchtitan.components.loss import IGNORE_INDEX, build_cross_entropy_loss, cross_entropy_loss
from torchtitan.protocols.train_spec import LossFunction, TrainSpec

from stagewise.pipeline import is_transformers_model, without_peft
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.transformers_model import has_balancing_loss


class JobLoss:
    """Makes a ``Pipeline``'s microbatches from upstream's inputs and labels, and is its ``loss`` and its ``count``."""

    def __init__(self, summed: LossFunction, model: Any) -> None:
        self.summed = summed
        self.shares: list[tuple[torch.Tensor, int]] = []
        """On the last stage: the mean and the tokens of each microbatch, until the trainer clears it."""
        self._is_of_transformers = is_transformers_model(model)
        first_argument = next(iter(inspect.signature(model.forward).parameters))
        self._input_name = "input_ids" if self._is_of_transformers else first_argument
        self._adds_to_loss = self._is_of_transformers and has_balancing_loss(model)
        if self._adds_to_loss:  # Its loss is then just what it adds to the cross-entropy, by its own formula.
            without_peft(model).loss_function = _no_cross_entropy

    def microbatch(self, inputs: torch.Tensor, labels: torch.Tensor, keywords: Mapping[str, Any]) -> dict[str, Any]:
        microbatch = {self._input_name: inputs, "shift_labels": labels, **keywords}
        if self._is_of_transformers and "positions" in microbatch:
            microbatch["position_ids"] = microbatch.pop("positions")
        return microbatch | {"labels": labels} if self._adds_to_loss else microbatch

    def count(self, microbatch: Mapping[str, Any]) -> int:
        return int((microbatch["shift_labels"] != IGNORE_INDEX).sum())

    def __call__(self, output: Any, microbatch: Mapping[str, Any]) -> torch.Tensor:
        count = self.count(microbatch)
        loss = self.summed(output.logits if self._is_of_transformers else output, microbatch["shift_labels"])
        loss = loss / max(1, count) + (output.loss if self._adds_to_loss else 0)
        self.shares.append((loss.detach(), count))
        return loss


def _no_cross_entropy(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return logits.new_zeros((), dtype=torch.float32)


def build_loss(spec: TrainSpec, config: JobConfig, **options: object) -> LossFunction:
    """The spec's loss. Upstream's is not compiled where a ``Pipeline`` runs it in chunks: that needs whole logits."""
    return cross_entropy_loss if is_chunked(spec, config) else spec.build_loss_fn(config, **options)


def is_chunked(spec: TrainSpec, config: JobConfig) -> bool:
    """Under tensor parallelism each rank has only its share of the logits."""
    return spec.build_loss_fn is build_cross_entropy_loss and config.parallelism.tensor_parallel_degree == 1
