"""From a job's unsplit model on the meta device to its ``Pipeline``, sharded and initialized."""

import copy
import logging
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.train_spec import TrainSpec

from stagewise import Layout, Pipeline
from stagewise.checkpoint import Collectives
from stagewise.pipeline import canonical_names, is_transformers_model, materialize
from stagewise.training import memory_of
from torchtitan.stagewise import patches
from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.initial_weights import InitialWeights
from torchtitan.stagewise.models.transformers_model import has_adapter
from torchtitan.stagewise.parallel.loss import JobLoss
from torchtitan.stagewise.parallel.stage_layout import layout_for, parameter_count, schedule_of, stage_table

logger = logging.getLogger("stagewise")

_DROPOUT_AFTER = ("attention", "feed_forward", "moe")


def build_pipeline(
    model: nn.Module,
    spec: TrainSpec,
    config: JobConfig,
    dims: ParallelDims,
    loss: JobLoss,
    seed: int,
    device: torch.device,
) -> Pipeline:
    layout = layout_for(model, config, dims.world_size, -Collectives().max(-memory_of(device)))
    table = stage_table(model, layout)
    logger.info("Model %s %s, %s:\n%s", config.model.name, config.model.flavor, parameter_count(model), table)
    # Upstream overlaps the experts' communication through a callback of torch's schedule runtime, which does not run.
    config.parallelism.pipeline_parallel_expert_parallel_overlap = False
    # An adapter's base is always loaded, and that load gives the adapter its first values.
    weights = None if has_adapter(model) else InitialWeights(copy.deepcopy(model), layout, seed, device)
    pipeline = Pipeline(
        model,
        layout=layout,
        mesh=_mesh(dims),
        schedule=schedule_of(config),
        microbatches=1,  # The trainer cuts its batches itself, as masks and context parallelism come after the cut.
        loss=loss,
        count=loss.count,
        # The forward of torchtitan's models skips the modules that a stage lacks.
        forward=None if is_transformers_model(model) else "own",
        mixed_precision=None if dims.fsdp_enabled else autocast_dtype(config),
        parallelize=partial(_prepare, spec, config, dims, layout, weights, device),
    )
    return pipeline.train()


def autocast_dtype(config: JobConfig) -> torch.dtype | None:
    """What a job without FSDP computes in. Weights, their gradients and the optimizer state stay in float32."""
    training = config.training
    is_mixed = training.dtype == "float32" and training.mixed_precision_param != "float32"
    return TORCH_DTYPE_MAP[training.mixed_precision_param] if is_mixed else None


def _mesh(dims: ParallelDims) -> DeviceMesh:
    names = [name for name in ("pp", "dp_replicate", "fsdp", "tp") if dims.get_optional_mesh(name) is not None]
    return dims.get_mesh(names) if names else DeviceMesh(dims.world_mesh.device_type, [0], mesh_dim_names=("pp",))


def _prepare(
    spec: TrainSpec,
    config: JobConfig,
    dims: ParallelDims,
    layout: Layout,
    weights: InitialWeights | None,
    device: torch.device,
    part: nn.Module,
) -> nn.Module:
    _untie(part)
    if config.model.dropout:
        _add_dropout(part, config.model.dropout)
    if dims.tp_enabled and device.type == "cpu":
        patches.attend_to_sharded_heads_on_cpu(part)
    part = spec.parallelize_fn(part, dims, config)
    if dims.tp_enabled and config.compile.enable:
        patches.finish_embedding_before_compiled_layers(part)

    is_offloaded = config.training.enable_cpu_offload
    home = "cpu" if is_offloaded or config.checkpoint.create_seed_checkpoint else device.type
    if is_transformers_model(part):
        materialize(part, home, buffer_device=device)
    else:  # Their own init_weights computes their buffers.
        part.to_empty(device=home)
    _tie_unsharded(part, layout)
    if weights is not None:
        weights.fill(part, device if is_offloaded else None)
    return part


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
