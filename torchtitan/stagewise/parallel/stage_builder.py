"""From the unsplit model on the meta device to this rank's stages: the functions of the job's ``TrainSpec``."""

import copy
import logging
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.pipeline_parallel import build_pipeline_schedule
from torchtitan.protocols.train_spec import LossFunction, ParallelizeFunction

from stagewise.pipeline import Layout, canonical_names, materialize, split_model
from torchtitan.stagewise import patches
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.initial_weights import InitialWeights
from torchtitan.stagewise.models.seeds import shared_seed
from torchtitan.stagewise.models.transformers_model import is_transformers_model
from torchtitan.stagewise.parallel.precision import autocast_forward
from torchtitan.stagewise.parallel.stage_layout import layout_for, stage_table

logger = logging.getLogger("stagewise")

_DROPOUT_AFTER = ("attention", "feed_forward", "moe")


class StageBuilder:
    """Upstream's trainer calls ``pipeline`` or ``parallelize``; the layout and the seed are known after that."""

    layout: Layout
    seed: int

    def __init__(self, upstream_parallelize: ParallelizeFunction, device: torch.device) -> None:
        self._upstream_parallelize = upstream_parallelize
        self._device = device
        self.tokens_per_step: float | torch.Tensor = 1.0
        """What a pipeline's gradients are divided by. The trainer sets it before each backward."""

    def parallelize(self, model: nn.Module, dims: ParallelDims, config: JobConfig) -> nn.Module:
        weights = self._plan(model, config)
        return self._prepare(model, dims, config, weights)

    def pipeline(
        self,
        model: nn.Module,
        dims: ParallelDims,
        config: JobConfig,
        device: torch.device,
        model_args: object,
        parallelize: object,
        loss_fn: LossFunction,
    ) -> tuple[Any, list[nn.Module], bool, bool]:
        weights = self._plan(model, config)
        # Upstream overlaps the experts' communication on CUDA streams, even with no such communication or no CUDA.
        config.parallelism.pipeline_parallel_expert_parallel_overlap &= dims.ep_enabled and device.type != "cpu"
        mesh = dims.get_mesh("pp")
        parts = split_job_model(model, self.layout, mesh.get_local_rank())
        parts = [self._prepare(part, dims, config, weights) for part in parts]
        stages: list[Any] = [
            patches.BufferKeepingStage(part, stage.index, len(self.layout.stages), device, group=mesh.get_group())
            for part, stage in zip(parts, self.layout.stages_on(mesh.get_local_rank()), strict=True)
        ]
        schedule = build_pipeline_schedule(config, stages, partial(self._loss_per_token_in_backward, loss_fn))
        return schedule, parts, any(stage.is_first for stage in stages), any(stage.is_last for stage in stages)

    def _plan(self, model: nn.Module, config: JobConfig) -> InitialWeights:
        self.layout = layout_for(model, config)
        self.seed = shared_seed(config.debug.seed)
        count = sum(parameter.numel() for parameter in model.parameters())
        table = stage_table(model, self.layout)
        logger.info("Model %s %s, %s parameters:\n%s", config.model.name, config.model.flavor, f"{count:,}", table)
        return InitialWeights(copy.deepcopy(model), self.layout, self.seed, self._device)

    def _prepare(self, part: nn.Module, dims: ParallelDims, config: JobConfig, weights: InitialWeights) -> nn.Module:
        _untie(part)
        if config.model.dropout:
            _add_dropout(part, config.model.dropout)
        if dims.tp_enabled and self._device.type == "cpu":
            patches.attend_to_sharded_heads_on_cpu(part)
        part = self._upstream_parallelize(part, dims, config)
        if dims.tp_enabled and config.compile.enable:
            patches.finish_embedding_before_compiled_layers(part)
        patches.sum_fsdp_gradients_plainly(part)
        if not dims.fsdp_enabled:
            autocast_forward(part, config, self._device.type)
        if is_transformers_model(part):  # Upstream's trainer calls to_empty, which would lose the computed buffers.
            part.to_empty = partial(materialize, part, buffer_device=self._device)  # type: ignore[assignment]

        def init_weights(buffer_device: torch.device | None = None) -> None:
            _tie_unsharded(part, self.layout)
            weights.fill(part, buffer_device)

        part.init_weights = init_weights  # type: ignore[assignment]
        return part

    def _loss_per_token_in_backward(self, loss_fn: LossFunction, *prediction_and_labels: torch.Tensor) -> torch.Tensor:
        """Upstream divides a pipeline's summed loss by the token count only afterwards, for the log."""
        loss = loss_fn(*prediction_and_labels)
        if loss.requires_grad:
            loss.register_hook(lambda gradient: gradient / self.tokens_per_step)
        return loss


def split_job_model(model: nn.Module, layout: Layout, pp_rank: int) -> list[nn.Module]:
    """The forward of torchtitan's models skips the modules that a stage lacks. That of transformers' does not."""
    return split_model(model, layout, pp_rank, forward=None if is_transformers_model(model) else "own")


def _untie(part: nn.Module) -> None:
    """TP and FSDP shard each module's parameters on their own. ``TiedWeights`` keeps the copies equal."""
    seen: set[int] = set()
    for name, parameter in list(part.named_parameters(remove_duplicate=False)):
        if id(parameter) in seen:
            _set_parameter(part, name, copy.deepcopy(parameter))
        seen.add(id(parameter))


def _tie_unsharded(part: nn.Module, layout: Layout) -> None:
    canonical = canonical_names(part)
    own = {canonical(name): (name, parameter) for name, parameter in part.named_parameters()}
    for tie in layout.ties:
        copies = [own[name] for name in tie if name in own and not isinstance(own[name][1], DTensor)]
        for name, _ in copies[1:]:
            _set_parameter(part, name, copies[0][1])


def _set_parameter(part: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(part.get_submodule(owner), attribute, parameter)


def _add_dropout(part: nn.Module, probability: float) -> None:
    def drop(module: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
        return nn.functional.dropout(output, probability, module.training)

    for layer in part.get_submodule("layers").children():
        for name, block in layer.named_children():
            if name in _DROPOUT_AFTER:
                block.register_forward_hook(drop)
