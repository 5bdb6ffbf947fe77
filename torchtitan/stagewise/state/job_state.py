"""What a job saves besides weights and optimizer state, and how a resume applies it under any layout."""

import logging
from collections.abc import Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torchtitan.components.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optimizer import OptimizersContainer
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import ConfigError, Layout, LoadReport
from stagewise.checkpoint import random_state, restore_random_state
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.data import TrainingLoader
from torchtitan.stagewise.models.seeds import reseed
from torchtitan.stagewise.state.metrics import Metrics

logger = logging.getLogger("stagewise")

_DEGREE_LABELS = {"pp": "PP", "tp": "TP", "dp_shard": "FSDP", "dp_replicate": "DDP", "cp": "CP", "ep": "EP"}
_CONFIG_KEYS = {"initial_lr": "lr", "betas": "beta1, beta2", "eps": "eps", "weight_decay": "weight_decay"}


class TrainerState(Protocol):
    """What saving and resuming read and set on the trainer."""

    job_config: JobConfig
    parallel_dims: ParallelDims
    device: torch.device
    model_spec: TrainSpec
    model_args: BaseModelArgs
    model_parts: list[nn.Module]
    layout: Layout
    optimizers: OptimizersContainer
    lr_schedulers: LRSchedulersContainer
    dataloader: Any
    tokenizer: Any
    metrics_processor: Metrics
    seed: int
    step: int
    tokens_per_step: int
    gradient_accumulation_steps: int
    details: dict[str, Any]
    """What each checkpoint records of the model, the tokenizer and the config."""

    def require_finite_step(self) -> None: ...

    def metrics_of_step(self, validate: bool) -> dict[str, float]: ...


class JobState:
    def __init__(self, trainer: TrainerState) -> None:
        self._trainer = trainer
        self.degrees = {name: getattr(trainer.parallel_dims, name) for name in _DEGREE_LABELS}
        self._groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self._configured = [_hyperparameters(group) for group in self._groups]
        self._derive_random_state()
        trainer.details["global_batch_size"] = self._batch_of_one_pass() * trainer.gradient_accumulation_steps

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state that all ranks share, under upstream's keys, and this rank's own."""
        trainer = self._trainer
        shared = {
            "train_state": {"step": trainer.step, "ntokens_seen": trainer.metrics_processor.tokens_seen},
            "lr_scheduler": trainer.lr_schedulers.state_dict(),
        }
        own: dict[str, Any] = {"rng": random_state(trainer.device)}
        # Only our loader's position is global. That of a custom train spec is one rank's.
        (shared if isinstance(trainer.dataloader, TrainingLoader) else own)["dataloader"] = (
            trainer.dataloader.state_dict()
        )
        return shared, own

    def restore(self, report: LoadReport, excluded: set[str]) -> None:
        """Go on from a loaded checkpoint. What a weights-only one lacks is worked out from its step."""
        trainer, extra = self._trainer, report.extra
        progress = extra.get("train_state", {})
        step = int(progress.get("step", report.step or report.details.get("step", 0)))
        if step and "train_state" not in excluded:
            self._keep_global_batch(report)
        tokens = int(progress.get("ntokens_seen", step * trainer.tokens_per_step))
        if report.format_version is None and "ntokens_seen" in progress:  # Upstream saves one rank's count.
            tokens *= extra.get("dataloader", {}).get("world_size", 1)
        if "train_state" not in excluded:
            trainer.step, trainer.metrics_processor.tokens_seen = step, tokens
        schedule = extra.get("lr_scheduler", {})
        self._apply_configured_hyperparameters()
        if "lr_scheduler" not in excluded:
            self._move_schedule(schedule.get("last_epoch", step), schedule)
        if "dataloader" not in excluded and step:
            self._restore_data(report, tokens)
        same_layout = report.degrees == self.degrees and report.layout == trainer.layout
        saved_rng = report.per_rank.get("rng", {}) if same_layout and "rng" not in excluded else {}
        if not restore_random_state(saved_rng, trainer.device):
            self._derive_random_state()

    def describe_change(self, report: LoadReport) -> str:
        """Such as "saved as PP=2, resumed as PP=4 x TP=2"."""
        layout = self._trainer.layout
        now = _describe(self.degrees, len(layout.stages))
        if not report.degrees or report.layout is None:
            return f"saved in an unrecorded layout, resumed as {now}"
        then = _describe(report.degrees, len(report.layout.stages))
        if then != now:
            return f"saved as {then}, resumed as {now}"
        return f"{now}, as saved" if report.layout.stages == layout.stages else f"{now}, with other stage boundaries"

    def _batch_of_one_pass(self) -> int:
        return self._trainer.job_config.training.local_batch_size * _replicas(self.degrees)

    def _keep_global_batch(self, report: LoadReport) -> None:
        """Unless the config names a batch, gradient accumulation makes up for fewer replicas or smaller passes."""
        trainer, one_pass, batch = self._trainer, self._batch_of_one_pass(), _saved_global_batch(report)
        config, key = trainer.job_config, "training.global_batch_size"
        if config.training.global_batch_size != -1 or batch in (None, trainer.details["global_batch_size"]):
            return
        if batch % one_pass or (config.optimizer.early_step_in_backward and batch > one_pass):
            obstacle = (
                "which does not divide that" if batch % one_pass else "and early_step_in_backward allows only one"
            )
            raise ConfigError(
                f"the run's global batch is {batch} samples. A pass of this launch takes {one_pass} "
                f"(training.local_batch_size = {config.training.local_batch_size} x {_replicas(self.degrees)} "
                f"data-parallel), {obstacle}. To keep the batch, change training.local_batch_size or the number of "
                f"ranks. To change it, add --{key} {one_pass}."
            )
        trainer.gradient_accumulation_steps = batch // one_pass
        trainer.tokens_per_step, trainer.details["global_batch_size"] = batch * config.training.seq_len, batch
        logger.info("The run keeps its global batch of %d, in %d passes. %s changes it.", batch, batch // one_pass, key)

    def _derive_random_state(self) -> None:
        # The ranks of one tensor-parallel group share a stream, as they compute parts of the same layers.
        trainer = self._trainer
        reseed(trainer.seed, trainer.step, dist.get_rank() // trainer.parallel_dims.tp)

    def _apply_configured_hyperparameters(self) -> None:
        """The config wins over the checkpoint."""
        for key, name in _CONFIG_KEYS.items():
            saved, configured = self._groups[0].get(key), self._configured[0].get(key)
            if saved != configured:
                logger.warning(
                    "optimizer.%s changed from %s to %s. The new value takes effect.", name, saved, configured
                )
        for group, configured in zip(self._groups, self._configured, strict=True):
            group.update(configured)

    def _move_schedule(self, position: int, saved: Mapping[str, Any]) -> None:
        """The position is the schedule's only state. The rate follows from it and the config."""
        schedulers: list[Any] = list(self._trainer.lr_schedulers)
        for scheduler in schedulers:
            # Upstream's formula has no value past its last step, where a finished run under fewer steps would be.
            last = self._trainer.job_config.lr_scheduler.total_steps or self._trainer.job_config.training.steps
            rates = [
                base * shape(min(position, last))
                for base, shape in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            ]
            scheduler.last_epoch, scheduler._step_count, scheduler._last_lr = position, position + 1, rates
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate
        before, now = saved.get("_last_lr", [None])[0], self._groups[0]["lr"]
        if before is not None and before != now:
            logger.warning("The LR of the next step is %.3e under this config, and was %.3e as saved.", now, before)

    def _restore_data(self, report: LoadReport, tokens: int) -> None:
        loader = self._trainer.dataloader
        if not isinstance(loader, TrainingLoader):
            self._restore_custom_data(report)
        elif report.format_version is not None and "dataloader" in report.extra:
            loader.load_state_dict(report.extra["dataloader"])
        else:
            samples = tokens // self._trainer.job_config.training.seq_len
            logger.warning("The checkpoint has no Stagewise data position. Going on after %d samples.", samples)
            loader.skip_to(samples)

    def _restore_custom_data(self, report: LoadReport) -> None:
        """Each rank saved its own position, which fits only a rank that reads the same share of the data."""
        loader = self._trainer.dataloader
        same_shares = report.degrees == self.degrees or _replicas(report.degrees) == _replicas(self.degrees) == 1
        if same_shares and "dataloader" in report.per_rank:
            loader.load_state_dict(report.per_rank["dataloader"])
        elif loader.state_dict():
            raise ConfigError(
                f"{report.path} has no position of the TrainSpec's own data loader for this layout, so the run would "
                "see its data again. Resume in the layout of the save, or start the data over with "
                "--checkpoint.exclude_from_loading dataloader."
            )


def _replicas(degrees: Mapping[str, int]) -> int:
    return degrees.get("dp_shard", 1) * degrees.get("dp_replicate", 1)


def _saved_global_batch(report: LoadReport) -> int | None:
    """Earlier releases recorded only the config. Torchtitan itself records neither."""
    training = report.details.get("config", {}).get("training")
    if "global_batch_size" in report.details or not training:
        return report.details.get("global_batch_size")
    return max(training["global_batch_size"], training["local_batch_size"] * _replicas(report.degrees))


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _describe(degrees: Mapping[str, int], stages: int) -> str:
    text = " x ".join(f"{label}={degrees[name]}" for name, label in _DEGREE_LABELS.items() if degrees.get(name, 1) > 1)
    return (text or "one process") + (f" ({stages} stages)" if stages > degrees.get("pp", 1) else "")
