"""What a job will hold and save, worked out on the meta device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torchtitan.config import TORCH_DTYPE_MAP

from stagewise.names import fold_names
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.planning import plan_stages
from stagewise.tools.reference_model import ReferenceModel
from torchtitan.stagewise.config import JobConfig, check_world_size, load_config, ranks_needed
from torchtitan.stagewise.models.registry import build_on_meta, resolve_model
from torchtitan.stagewise.parallel.stage_layout import layout_for

_ADAM_SLOTS = 2


@dataclass(frozen=True)
class StageEstimate:
    index: int
    rank: int
    modules: list[str]
    parameters: int
    weight_bytes: int


@dataclass(frozen=True)
class RankEstimate:
    """The state on each device of one pipeline rank. Activations and communication buffers come on top."""

    rank: int
    devices: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Estimate:
    model: str
    parameters: int
    dtype: str
    world_size: int
    degrees: dict[str, int]
    schedule: str | None
    stages: list[StageEstimate]
    ties: tuple[tuple[str, ...], ...]
    ranks: list[RankEstimate]
    weights_checkpoint_bytes: int
    checkpoint_bytes: int
    kept_checkpoints: int | None
    """How many retention keeps at most; ``None`` if it keeps all."""


def estimate_job(config_file: str, flags: Sequence[str] = (), world_size: int | None = None) -> Estimate:
    """``world_size`` is by default the least that the job runs on."""
    config, model = _job(config_file, flags)
    world_size = world_size or ranks_needed(config)
    check_world_size(config, world_size)
    layout, degrees = layout_for(model, config), _degrees(config, world_size)
    state = {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, torch.Tensor)}
    held: dict[int, dict[str, torch.Tensor]] = {stage.index: {} for stage in layout.stages}
    for name, tensor in state.items():
        for stage in [owner] if (owner := layout.owner(name)) else layout.stages:
            held[stage.index][name] = tensor
    stages = [
        StageEstimate(s.index, s.rank, fold_names(s.modules), *_count(held[s.index].values())) for s in layout.stages
    ]
    parameters, weights = _count(state.values())
    trained = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return Estimate(
        model=f"{config.model.name} {config.model.flavor}",
        parameters=parameters,
        dtype=config.training.dtype,
        world_size=world_size,
        degrees=degrees,
        schedule=config.parallelism.pipeline_parallel_schedule if layout.pp_degree > 1 else None,
        stages=stages,
        ties=layout.ties,
        ranks=[_rank(rank, layout, held, degrees, world_size) for rank in range(layout.pp_degree)],
        weights_checkpoint_bytes=weights,
        checkpoint_bytes=weights + _ADAM_SLOTS * trained,
        kept_checkpoints=config.checkpoint.keep_latest_k or None,
    )


def job_reference(config_file: str) -> ReferenceModel:
    """The names and shapes that a checkpoint of the job must have."""
    return ReferenceModel.from_layout(config_file, plan_stages(_job(config_file, ())[1], 1))


def _job(config_file: str, flags: Sequence[str]) -> tuple[JobConfig, nn.Module]:
    config = load_config(["--job.config_file", config_file, *flags])
    spec, args = resolve_model(config)
    return config, build_on_meta(spec, args, TORCH_DTYPE_MAP[config.training.dtype])


def _degrees(config: JobConfig, world_size: int) -> dict[str, int]:
    settings = config.parallelism
    degrees = {
        "pp": settings.pipeline_parallel_degree,
        "dp_replicate": settings.data_parallel_replicate_degree,
        "dp_shard": settings.data_parallel_shard_degree,
        "cp": settings.context_parallel_degree,
        "tp": settings.tensor_parallel_degree,
    }
    rest = world_size
    for degree in degrees.values():
        rest //= abs(degree)
    return {name: rest if degree == -1 else degree for name, degree in degrees.items()} | {
        "ep": settings.expert_parallel_degree
    }


def _count(tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
    """Parameters, and bytes with buffers. A tied tensor counts once."""
    unique = {id(tensor): tensor for tensor in tensors}.values()
    return sum(t.numel() for t in unique if isinstance(t, nn.Parameter)), sum(t.nbytes for t in unique)


def _rank(
    rank: int,
    layout: Layout,
    held: dict[int, dict[str, torch.Tensor]],
    degrees: dict[str, int],
    world_size: int,
) -> RankEstimate:
    """FSDP shards every parameter, and tensor parallelism all but the norms. Both untie what they shard."""
    devices, weights, trained = world_size // layout.pp_degree, 0, 0
    for stage in layout.stages_on(rank):
        tensors = list(held[stage.index].values())
        for tensor in tensors if devices > 1 else {id(tensor): tensor for tensor in tensors}.values():
            if not isinstance(tensor, nn.Parameter):
                weights += tensor.nbytes
                continue
            share = tensor.nbytes // (degrees["dp_shard"] * degrees["cp"] * (degrees["tp"] if tensor.ndim > 1 else 1))
            weights += share
            trained += share if tensor.requires_grad else 0
    return RankEstimate(rank, devices, weights, trained, _ADAM_SLOTS * trained, weights + (1 + _ADAM_SLOTS) * trained)
