"""Upstream's training loop, around a ``Pipeline`` and Stagewise checkpoints."""

import contextlib
import dataclasses
import logging
import math
import os
import signal
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torchtitan.components.tokenizer import build_hf_tokenizer
from torchtitan.components.validate import BaseValidator, build_validator
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import ParallelDims
from torchtitan.distributed import utils as dist_utils
from torchtitan.hf_datasets.text_datasets import build_text_dataloader
from torchtitan.protocols.model_converter import build_model_converters
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools import utils as upstream_tools
from torchtitan.train import Trainer

from stagewise import ConfigError, NonFiniteError, TiedWeights, Watchdog
from stagewise.checkpoint import Collectives
from torchtitan.stagewise import data, patches
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.registry import build_on_meta, model_record, resolve_model
from torchtitan.stagewise.models.seeds import shared_seed
from torchtitan.stagewise.parallel.job_pipeline import build_pipeline
from torchtitan.stagewise.parallel.loss import JobLoss, build_loss
from torchtitan.stagewise.patches.device import gpu_count
from torchtitan.stagewise.state.checkpoints import JobCheckpoints
from torchtitan.stagewise.state.config_changes import config_record
from torchtitan.stagewise.state.metrics import Metrics
from torchtitan.stagewise.step import JobSteps, Validator

logger = logging.getLogger("stagewise")

PAUSE_SIGNAL = signal.SIGUSR2
"""The launcher sends it when a node joins. The ranks keep the step that they are at, and exit."""

_GPU_SETTINGS = (
    "profiling.enable_memory_snapshot",
    "training.enable_cpu_offload",
    "training.gc_debug",
    "parallelism.enable_async_tensor_parallel",
)


class StagewiseTrainer(Trainer):
    """It has a constructor and a step of its own, since upstream's build and run the stages themselves.

    ``elastic_batch`` is the global batch of a job whose number of nodes may change. Such a job can also be paused.
    """

    job_config: JobConfig
    metrics_processor: Metrics
    checkpointer: JobCheckpoints  # type: ignore[assignment]
    dataloader: Any

    def __init__(self, job_config: JobConfig, elastic_batch: int | None = None) -> None:
        if not gpu_count():
            patches.use_cpu()
            _turn_off_gpu_settings(job_config)
        self.job_config, training = job_config, job_config.training
        self.model_spec, self.model_args = resolve_model(job_config)
        self.details: dict[str, Any] = {
            "model": model_record(job_config.model.name, job_config.model.flavor, self.model_args),
            "config": config_record(job_config),
        }
        self.device = torch.device(upstream_tools.device_type, int(os.environ["LOCAL_RANK"]))
        upstream_tools.device_module.set_device(self.device)
        self.parallel_dims = dims = self.init_distributed()
        self._watchdog = Watchdog(timedelta(seconds=job_config.comm.train_timeout_seconds))
        job_config.maybe_log()
        self.gc_handler = upstream_tools.GarbageCollection(training.gc_freq, training.gc_debug)
        dist_utils.set_determinism(dims, self.device, job_config.debug, distinct_seed_mesh_dims=["pp"])
        self.seed = shared_seed(job_config.debug.seed)

        replicas = dims.dp_replicate * dims.dp_shard
        batch = elastic_batch or training.global_batch_size
        self.gradient_accumulation_steps = max(1, batch // (training.local_batch_size * replicas))
        self.tokens_per_step = (
            self.gradient_accumulation_steps * training.local_batch_size * replicas * training.seq_len
        )
        self.step = self.ntokens_seen = self._steps_taken = 0
        self._grad_norm, self._loss = torch.zeros(()), 0.0
        self._is_elastic = elastic_batch is not None
        self._told_to_pause = self._is_paused = False
        self._build_data()
        self._build_model()
        if job_config.validation.enable:
            self.validator = _ValidatingOnce(self._build_validator())
        self.checkpointer = JobCheckpoints(self)

    def init_distributed(self) -> ParallelDims:
        with patches.surviving_restarts():
            upstreams = super().init_distributed()
        dims = patches.ReplicatingDims(**dataclasses.asdict(upstreams))
        patches.cache_compiled_graphs_by_rank(dims)
        return dims

    def train(self) -> None:
        with patches.without_final_sleep(), patches.compiling_with_meshes_last():
            super().train()
        self.checkpointer.finish()
        if self.checkpointer.told_to_stop:
            outlook = "Launch again to go on" if self.checkpointer.saves else "This job saves no checkpoints"
            logger.info("Stopped after step %d, as a signal asked. %s.", self.step, outlook)
        elif self._is_paused:
            logger.info("Paused after step %d.", self.step)
        elif self._steps_taken:
            logger.info("Training completed at step %d.", self.step)
        else:
            logger.info("Nothing to do: the run is at step %d. Raise training.steps to extend it.", self.step)

    def should_continue_training(self) -> bool:
        return super().should_continue_training() and not self.checkpointer.told_to_stop and not self._pauses()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._watchdog.close()

    def post_dataloading_process(self, *batch: Any) -> Any:
        self._watchdog.advance()
        return super().post_dataloading_process(*batch)

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        # A launch's first step may compile, or wait for a stream to reach its position.
        with self._watchdog.step() if self._steps_taken else contextlib.nullcontext():
            self._take_step(data_iterator)

    def _pauses(self) -> bool:
        if not self._is_elastic:
            return False
        if not self._steps_taken:  # Until now the signal ends the rank, which has nothing to lose.
            signal.signal(PAUSE_SIGNAL, lambda *_: setattr(self, "_told_to_pause", True))
            return False
        self._is_paused = bool(Collectives().max(self._told_to_pause))
        if self._is_paused:
            self.checkpointer.secure(self.step)
        return self._is_paused

    def _take_step(self, data_iterator: Iterator[Any]) -> None:
        batches = [next(data_iterator) for _ in range(self.gradient_accumulation_steps)]
        self.metrics_processor.tokens_seen += self.tokens_per_step
        rate = self.lr_schedulers.schedulers[0].get_last_lr()[0]
        self.optimizers.zero_grad()
        self.steps.forget_losses()
        self._loss = self.steps.forward_backward(batches)
        self._grad_norm = self.pipeline.clip_grad_norm_(self.job_config.training.max_norm)
        self.optimizers.step()
        self.lr_schedulers.step()
        if self.metrics_processor.should_log(self.step):
            highest = self.steps.highest_loss()
            others = {"lr": rate, **self.steps.busy_shares()}
            self.metrics_processor.log(self.step, self._loss, highest, self._grad_norm.item(), others)
        self._steps_taken += 1
        if self._steps_taken == 1 and self.step > 1:  # Upstream shortens the timeouts after step 1 only.
            timeout = timedelta(seconds=self.job_config.comm.train_timeout_seconds)
            dist_utils.set_pg_timeouts(timeout, self.parallel_dims)

    def metrics_of_step(self, validate: bool) -> dict[str, float]:
        """The losses that a checkpoint records. Upstream would validate only after the save, so that comes forward."""
        if not self._steps_taken:
            return {}
        metrics = {"loss": self._loss}
        if validate and self.job_config.validation.enable and self.validator.should_validate(self.step):
            self.validator.validate(self.model_parts, self.step)
        if (validation := self.metrics_processor.last_validation) and validation[0] == self.step:
            metrics["val_loss"] = validation[1]
        return metrics

    def require_finite_step(self) -> None:
        """All ranks have the same values, so all raise. It waits for the device, so only a save or a log asks."""
        for name, value in (("gradient norm", self._grad_norm.item()), ("loss", self._loss)):
            if not math.isfinite(value):
                raise NonFiniteError(
                    f"the {name} of step {self.step} is {value}: the run has diverged. "
                    "It was not saved, and earlier checkpoints were kept. Launch again with a lower optimizer.lr."
                )

    def _build_data(self) -> None:
        """A custom spec keeps its own tokenizer and data loader."""
        spec, config = self.model_spec, self.job_config
        build_tokenizer = (
            data.build_tokenizer if spec.build_tokenizer_fn is build_hf_tokenizer else spec.build_tokenizer_fn
        )
        self.tokenizer = build_tokenizer(config) if build_tokenizer else None
        self.details |= data.tokenizer_record(self.tokenizer)
        mesh = self.parallel_dims.get_optional_mesh("batch")
        self._data_arguments: dict[str, Any] = {
            "dp_world_size": mesh.size() if mesh else 1,
            "dp_rank": mesh.get_local_rank() if mesh else 0,
            "tokenizer": self.tokenizer,
            "job_config": config,
        }
        build_loader: Any = data.build_dataloader if uses_our_data(spec) else spec.build_dataloader_fn
        self.dataloader = build_loader(**self._data_arguments)

    def _build_model(self) -> None:
        spec, config, dims, training = self.model_spec, self.job_config, self.parallel_dims, self.job_config.training
        patches.group_experts_only_on_hopper(self.model_args)
        self.model_args.update_from_config(config)
        model = build_on_meta(spec, self.model_args, TORCH_DTYPE_MAP[training.dtype])
        converters = build_model_converters(config, dims)
        converters.convert(model)
        metrics = self.metrics_processor = Metrics(config, dims)
        _, metrics.num_flops_per_token = self.model_args.get_nparams_and_flops(model, training.seq_len)

        self._job_loss = JobLoss(build_loss(spec, config, parallel_dims=dims), model)
        self.pipeline = build_pipeline(model, spec, config, dims, self._job_loss, self.seed, self.device)
        self.model_parts, self.layout = self.pipeline.parts, self.pipeline.layout
        self.steps = JobSteps(self.pipeline, self._job_loss, config, dims, self.post_dataloading_process)
        if config.optimizer.early_step_in_backward and TiedWeights(self.model_parts, self.layout).duplicates():
            raise ConfigError("optimizer.early_step_in_backward cannot train sharded tied weights. Turn it off.")
        if training.dtype != "float32" and training.mixed_precision_param == "float32" and not dims.fsdp_enabled:
            logger.warning("Only FSDP computes in more precision than training.dtype, so this job uses bfloat16.")

        self.optimizers = spec.build_optimizers_fn(self.model_parts, config.optimizer, dims)
        self.optimizers.register_step_post_hook(lambda *_: converters.post_optimizer_hook(self.model_parts))
        self.lr_schedulers = spec.build_lr_schedulers_fn(self.optimizers, config.lr_scheduler, training.steps)
        metrics.optimizers, metrics.model_parts = self.optimizers, self.model_parts

    def _build_validator(self) -> BaseValidator:
        config, dims, build = self.job_config, self.parallel_dims, self.model_spec.build_validator_fn
        if build is None or build is build_validator:
            batches = data.build_validation_dataloader(**self._data_arguments, infinite=config.validation.steps != -1)
            return Validator(config, self.steps, batches, self.metrics_processor)
        return build(
            **self._data_arguments,
            parallel_dims=dims,
            loss_fn=self._job_loss.summed,
            validation_context=self.steps.context,
            maybe_enable_amp=dist_utils.maybe_enable_amp(dims, config.training.mixed_precision_param, self.device.type),
            metrics_processor=self.metrics_processor,
        )


class _ValidatingOnce(BaseValidator):
    """Skips a step that was already validated for its checkpoint."""

    def __init__(self, validator: BaseValidator) -> None:
        self._validator = validator
        self._last_step: int | None = None

    def should_validate(self, step: int) -> bool:
        return step != self._last_step and self._validator.should_validate(step)

    def validate(self, model_parts: list[nn.Module], step: int) -> None:
        self._last_step = step
        self._validator.validate(model_parts, step)


def _turn_off_gpu_settings(config: JobConfig) -> None:
    for section, key in (setting.split(".") for setting in _GPU_SETTINGS):
        if getattr(getattr(config, section), key):
            logger.warning("%s.%s needs a GPU, and is turned off.", section, key)
            setattr(getattr(config, section), key, False)


def uses_our_data(spec: TrainSpec) -> bool:
    return spec.build_dataloader_fn is build_text_dataloader
