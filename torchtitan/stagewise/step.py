"""A job's batches on their way through its ``Pipeline``, in training and in validation."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed import ParallelDims
from torchtitan.distributed import utils as dist_utils

from stagewise import Pipeline
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.parallel.loss import JobLoss
from torchtitan.stagewise.state.metrics import BUSY, Metrics

Batch = tuple[dict[str, Any], torch.Tensor]
"""The inputs and the labels, as upstream's loaders give them."""


class JobSteps:
    """``prepare`` is upstream's ``post_dataloading_process``, which makes masks and shards for context parallelism."""

    def __init__(
        self, pipeline: Pipeline, loss: JobLoss, config: JobConfig, dims: ParallelDims, prepare: Callable[..., Any]
    ) -> None:
        self._pipeline, self._loss, self._dims, self._prepare = pipeline, loss, dims, prepare
        self._rows = config.parallelism.pipeline_parallel_microbatch_size if dims.pp_enabled else None
        self.context = dist_utils.get_train_context(dims.tp_enabled and not config.parallelism.disable_loss_parallel)

    def forward_backward(self, batches: Sequence[Batch]) -> float:
        """Accumulate the gradients of one optimizer step, and return its loss."""
        tokens = self.tokens_in(batches)
        return sum(self._run(self._pipeline.forward_backward, batch, tokens) for batch in batches)

    def evaluate(self, batch: Batch) -> float:
        """The sum of the loss over all replicas' tokens."""
        earlier = len(self._loss.shares)
        total = self._run(self._pipeline.evaluate, batch, 1)
        del self._loss.shares[earlier:]
        return total

    def tokens_in(self, batches: Sequence[Batch]) -> int:
        """Those that have a label, over all replicas."""
        own = torch.tensor(sum(int((labels != IGNORE_INDEX).sum()) for _, labels in batches))
        if not self._dims.dp_enabled:
            return int(own)
        return int(dist_utils.dist_sum(own.to(self._pipeline.device), self._dims.get_mesh("batch")))

    def busy_shares(self) -> dict[str, float]:
        """The metrics of how much of the passes since the last call each stage computed. It is collective."""
        shares = self._pipeline.busy_shares() if self._dims.pp_enabled else []
        return {f"{BUSY}{stage}": 100 * share for stage, share in enumerate(shares)}

    def forget_losses(self) -> None:
        self._loss.shares.clear()

    def highest_loss(self) -> float:
        """The highest of the replicas' own means since ``forget_losses``. It is collective."""
        highest = torch.tensor(-torch.inf, device=self._pipeline.device)
        if tokens := sum(count for _, count in self._loss.shares):
            total: Any = sum(loss * count for loss, count in self._loss.shares)
            highest.copy_((total.full_tensor() if isinstance(total, DTensor) else total) / tokens)
        dist.all_reduce(highest, dist.ReduceOp.MAX)
        return float(highest)

    def _run(self, call: Callable[..., torch.Tensor], batch: Batch, tokens: int) -> float:
        inputs, labels = batch
        device, size, microbatches = self._pipeline.device, self._rows or len(labels), []
        for start in range(0, len(labels), size):
            rows = slice(start, start + size)
            own = {key: value[rows].to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
            tokens_in, own_labels, more_inputs, keywords = self._prepare(own, labels[rows].to(device))
            microbatches.append(self._loss.microbatch(tokens_in, own_labels, more_inputs | keywords))
        with self.context():
            return float(call(*microbatches, num_items_in_batch=max(1, tokens)))


class Validator(BaseValidator):
    """The mean loss of the validation data's tokens."""

    def __init__(self, config: JobConfig, steps: JobSteps, batches: Iterable[Batch], metrics: Metrics) -> None:
        super().__init__(config)
        self._steps, self._batches, self._metrics = steps, batches, metrics

    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        count, total, tokens = self.job_config.validation.steps, 0.0, 0
        for batch in itertools.islice(self._batches, None if count == -1 else count):
            self._metrics.ntokens_since_last_log += batch[1].numel()
            total += self._steps.evaluate(batch)
            tokens += self._steps.tokens_in([batch])
        self._metrics.log_validation(total / max(1, tokens), step)
