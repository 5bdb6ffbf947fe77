"""Upstream's trainer, with name-preserving stages, tied weights and Stagewise checkpoints."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import nn
from torchtitan.components.tokenizer import build_hf_tokenizer
from torchtitan.components.validate import BaseValidator
from torchtitan.distributed import ParallelDims
from torchtitan.distributed import utils as dist_utils
from torchtitan.distributed.utils import clip_grad_norm_
from torchtitan.hf_datasets.text_datasets import build_text_dataloader
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools import utils as upstream_tools
from torchtitan.train import Trainer

from stagewise import ConfigError, NonFiniteError, TiedWeights
from torchtitan.stagewise import data, patches
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.registry import model_record, resolve_model
from torchtitan.stagewise.parallel.precision import build_loss
from torchtitan.stagewise.parallel.stage_builder import StageBuilder
from torchtitan.stagewise.patches.device import gpu_count
from torchtitan.stagewise.state.checkpoints import JobCheckpoints
from torchtitan.stagewise.state.config_changes import config_record
from torchtitan.stagewise.state.metrics import Metrics

logger = logging.getLogger("stagewise")

_GPU_SETTINGS = (
    "profiling.enable_memory_snapshot",
    "training.enable_cpu_offload",
    "training.gc_debug",
    "parallelism.enable_async_tensor_parallel",
)


class StagewiseTrainer(Trainer):
    job_config: JobConfig
    metrics_processor: Metrics
    checkpointer: JobCheckpoints  # type: ignore[assignment]
    dataloader: Any

    def __init__(self, job_config: JobConfig) -> None:
        if not gpu_count():
            patches.use_cpu()
            _turn_off_gpu_settings(job_config)
        self.model_spec, model_args = resolve_model(job_config)
        self.details: dict[str, Any] = {
            "model": model_record(job_config.model.name, job_config.model.flavor, model_args),
            "config": config_record(job_config),
        }
        patches.group_experts_only_on_hopper(model_args)
        device = torch.device(upstream_tools.device_type, int(os.environ["LOCAL_RANK"]))
        self._builder = StageBuilder(self.model_spec.parallelize_fn, device)
        with patches.constructing_trainer(self._spec(job_config, model_args), data.build_validation_dataloader):
            super().__init__(job_config)

        self.layout, self.seed = self._builder.layout, self._builder.seed
        dims, training = self.parallel_dims, job_config.training
        sequences = training.local_batch_size * self.gradient_accumulation_steps * dims.dp_replicate * dims.dp_shard
        self.tokens_per_step = sequences * training.seq_len
        self.details |= data.tokenizer_record(self.tokenizer)
        pipeline = dims.get_mesh("pp").get_group() if dims.pp_enabled else None
        self._ties = TiedWeights(self.model_parts, self.layout, pipeline)
        if job_config.optimizer.early_step_in_backward and self._ties.duplicates():
            raise ConfigError("optimizer.early_step_in_backward cannot train sharded tied weights. Turn it off.")
        if training.dtype != "float32" and training.mixed_precision_param == "float32" and not dims.fsdp_enabled:
            logger.warning("Only FSDP computes in more precision than training.dtype, so this job uses bfloat16.")
        self._steps_taken = 0
        self._grad_norm = torch.zeros(())
        self._losses: list[torch.Tensor] = []
        if job_config.validation.enable:
            self.validator = _ValidatingOnce(self.validator)
        self.checkpointer = JobCheckpoints(self)

    def init_distributed(self) -> ParallelDims:
        with patches.surviving_restarts():
            dims = super().init_distributed()
        patches.cache_compiled_graphs_by_rank(dims)
        return dims

    def train(self) -> None:
        with patches.training(self._clip_grad_norm), patches.compiling_with_meshes_last():
            super().train()
        self.checkpointer.finish()
        if self.checkpointer.told_to_stop:
            outlook = "Launch again to go on" if self.checkpointer.saves else "This job saves no checkpoints"
            logger.info("Stopped after step %d, as a signal asked. %s.", self.step, outlook)
        elif self._steps_taken:
            logger.info("Training completed at step %d.", self.step)
        else:
            logger.info("Nothing to do: the run is at step %d. Raise training.steps to extend it.", self.step)

    def should_continue_training(self) -> bool:
        return super().should_continue_training() and not self.checkpointer.told_to_stop

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        self.metrics_processor.tokens_seen += self.tokens_per_step
        self._losses = []
        super().train_step(data_iterator)
        self._steps_taken += 1
        if self._steps_taken == 1 and self.step > 1:  # Upstream shortens the timeouts after step 1 only.
            timeout = timedelta(seconds=self.job_config.comm.train_timeout_seconds)
            dist_utils.set_pg_timeouts(timeout, self.parallel_dims)

    def forward_backward_step(self, *, global_valid_tokens: torch.Tensor, **batch: Any) -> torch.Tensor:
        self._builder.tokens_per_step = global_valid_tokens
        loss = super().forward_backward_step(global_valid_tokens=global_valid_tokens, **batch)
        self._losses.append(loss.detach())
        return loss

    def metrics_of_step(self, validate: bool) -> dict[str, float]:
        """The losses that a checkpoint records. Upstream would validate only after the save, so that comes forward."""
        if not self._losses:
            return {}
        dims, loss = self.parallel_dims, torch.stack(self._losses).sum()
        total = dist_utils.dist_sum(loss, dims.get_optional_mesh("loss")) if dims.dp_cp_enabled else loss.item()
        metrics = {"loss": self.metrics_processor.from_last_stage(total)[0]}
        if validate and self.job_config.validation.enable and self.validator.should_validate(self.step):
            self.validator.validate(self.model_parts, self.step)
        if (validation := self.metrics_processor.last_validation) and validation[0] == self.step:
            metrics["val_loss"] = validation[1]
        return metrics

    def require_finite_step(self) -> None:
        """All ranks have the same values, so all raise. It waits for the device, so only a save or a log asks."""
        for name, value in (("gradient norm", self._grad_norm.item()), ("loss", self.metrics_processor.last_loss)):
            if not math.isfinite(value):
                raise NonFiniteError(
                    f"the {name} of step {self.step} is {value}: the run has diverged. "
                    "It was not saved, and earlier checkpoints were kept. Launch again with a lower optimizer.lr."
                )

    def _clip_grad_norm(self, parameters: list[nn.Parameter], max_norm: float, **options: Any) -> torch.Tensor:
        """Upstream's clipping, with each tied weight's gradients summed and counted once."""
        self._grad_norm = self._ties.sum_and_clip(parameters, max_norm, partial(clip_grad_norm_, **options))
        return self._grad_norm

    def _spec(self, config: JobConfig, model_args: BaseModelArgs) -> TrainSpec:
        """The model's train spec with our parts in it. A custom spec keeps its own data loader and tokenizer."""
        spec = self.model_spec
        return dataclasses.replace(
            spec,
            model_args={config.model.flavor: model_args},
            parallelize_fn=self._builder.parallelize,
            pipelining_fn=self._builder.pipeline,
            build_tokenizer_fn=data.build_tokenizer
            if spec.build_tokenizer_fn is build_hf_tokenizer
            else spec.build_tokenizer_fn,
            build_dataloader_fn=data.build_dataloader if uses_our_data(spec) else spec.build_dataloader_fn,
            build_loss_fn=partial(build_loss, spec),
            build_metrics_processor_fn=Metrics,
            state_dict_adapter=None,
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
