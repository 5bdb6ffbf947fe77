"""Activation checkpointing, compilation and FSDP for a model of transformers, or for one of its stages."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.activation_checkpoint import apply_ac
from torchtitan.models.llama3.infra.parallelize import _op_sac_save_list

from torchtitan.stagewise.config import JobConfig
from torchtitan.stagewise.models.transformers_model import decoder_layers, has_adapter


def parallelize_transformers(part: nn.Module, dims: ParallelDims, config: JobConfig) -> nn.Module:
    layers = list(decoder_layers(part).values())
    checkpoint_activations(layers, config)
    if _compiles_model(config):
        for layer in layers:
            layer.forward = torch.compile(layer.forward, backend=config.compile.backend)
    if dims.fsdp_enabled:
        _shard(part, layers, dims, config)
    return part


def checkpoint_activations(layers: list[nn.Module], config: JobConfig) -> None:
    """Upstream's policies, applied in place: some models ask for a layer's class, which a wrapper would hide."""
    if config.activation_checkpoint.mode == "none":
        return
    holder = nn.ModuleDict({"layers": nn.ModuleList(layers)})
    apply_ac(
        holder,
        config.activation_checkpoint,
        model_compile_enabled=_compiles_model(config),
        op_sac_save_list=_op_sac_save_list,  # type: ignore[arg-type]
        base_folder=config.job.dump_folder,
    )
    wrappers: list[Any] = list(holder["layers"].children())
    for layer, wrapper in zip(layers, wrappers, strict=True):
        if wrapper is not layer:
            layer.forward = partial(wrapper.checkpoint_fn, layer.forward)


def _compiles_model(config: JobConfig) -> bool:
    return config.compile.enable and "model" in config.compile.components


def _shard(part: nn.Module, layers: list[nn.Module], dims: ParallelDims, config: JobConfig) -> None:
    training = config.training
    options: dict[str, Any] = {
        "mesh": dims.get_mesh(["dp_replicate", "fsdp"] if dims.dp_replicate_enabled else ["fsdp"]),
        "mp_policy": MixedPrecisionPolicy(
            TORCH_DTYPE_MAP[training.mixed_precision_param], TORCH_DTYPE_MAP[training.mixed_precision_reduce]
        ),
    }
    if training.enable_cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy()
    for parameter in () if has_adapter(part) else part.parameters():
        if parameter.is_floating_point():  # transformers keeps some routers in float32, and FSDP trains one dtype.
            parameter.data = parameter.data.to(TORCH_DTYPE_MAP[training.dtype])
    for layer in layers:
        fully_shard(layer, **options, reshard_after_forward=reshards_after_forward(config))
    # The rest stays with the root: a model's forward may read the weight of its embedding or head without a call.
    fully_shard(part, **options)


def reshards_after_forward(config: JobConfig) -> bool:
    """As upstream: by default a pipeline gathers its weights once for all microbatches."""
    settings = config.parallelism
    policy = settings.fsdp_reshard_after_forward
    return policy == "always" or (policy == "default" and settings.pipeline_parallel_degree == 1)
