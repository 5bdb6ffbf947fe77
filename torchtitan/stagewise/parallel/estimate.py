"""What a job will hold and save, worked out without allocating it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torchtitan.config import TORCH_DTYPE_MAP

from stagewise import plan_stages
from stagewise.names import fold_names
from stagewise.pipeline import size_of, tensors_by_stage
from stagewise.tools import ReferenceModel
from stagewise.training import Schedule, estimate_time
from torchtitan.stagewise.config import check_world_size, load_config, ranks_needed
from torchtitan.stagewise.config.schema import Checkpoint
from torchtitan.stagewise.models.registry import build_on_meta, resolve_model
from torchtitan.stagewise.models.transformers_model import TransformersArgs, check_transformers_job
from torchtitan.stagewise.parallel.memory import ADAM_SLOTS, JobMemory, RankMemory
from torchtitan.stagewise.parallel.stage_layout import layout_for, microbatches_of, schedule_of, workload_of


@dataclass(frozen=True)
class StageEstimate:
    index: int
    rank: int
    modules: list[str]
    parameters: int
    weight_bytes: int
    time_share: float
    """Of the work of all stages."""


@dataclass(frozen=True)
class Estimate:
    model: str
    parameters: int
    dtype: str
    """That of the weights that train."""
    trained_parameters: int
    frozen_dtype: str | None
    world_size: int
    degrees: dict[str, int]
    schedule: str | None
    stages: list[StageEstimate]
    bubble: float
    """The share of a step that the ranks are expected to wait for each other."""
    ties: tuple[tuple[str, ...], ...]
    ranks: list[RankMemory]
    weights_checkpoint_bytes: int
    checkpoint_bytes: int
    kept_checkpoints: int | None
    """How many retention keeps at most; ``None`` if it keeps all."""
    disk_bytes: int | None
    """Those checkpoints and one that is being written. Frozen weights count twice where steps link to them."""


def estimate_job(config_file: str, flags: Sequence[str] = (), world_size: int | None = None) -> Estimate:
    """``world_size`` is by default the least that the job runs on."""
    config = load_config(["--job.config_file", config_file, *flags])
    world_size = world_size or ranks_needed(config)
    check_world_size(config, world_size)
    spec, model_args = resolve_model(config)
    model = build_on_meta(spec, model_args, TORCH_DTYPE_MAP[config.training.dtype])
    if isinstance(model_args, TransformersArgs):
        check_transformers_job(model, model_args, config)
    layout = layout_for(model, config, world_size)
    order = Schedule(schedule_of(config), layout.pp_degree).order(len(layout.stages), microbatches_of(config))
    shares, bubble = estimate_time(model, layout, order, workload_of(config, world_size))
    memory = JobMemory(model, layout, config, world_size)
    stages, all_tensors = [], list[torch.Tensor]()
    for stage, tensors in zip(layout.stages, tensors_by_stage(model, layout), strict=True):
        modules, share = fold_names(stage.modules), shares[stage.index]
        stages.append(StageEstimate(stage.index, stage.rank, modules, *size_of(tensors.values()), share))
        all_tensors += tensors.values()
    parameters, weights = size_of(all_tensors)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    trained_parameters, trained_bytes = size_of(trained)
    checkpoint_bytes = weights + ADAM_SLOTS * trained_bytes
    return Estimate(
        model=f"{config.model.name} {config.model.flavor}",
        parameters=parameters,
        dtype=_main_dtype(trained),
        trained_parameters=trained_parameters,
        frozen_dtype=_main_dtype(frozen) if frozen else None,
        world_size=world_size,
        degrees=memory.degrees,
        schedule=config.parallelism.pipeline_parallel_schedule if layout.pp_degree > 1 else None,
        stages=stages,
        bubble=bubble,
        ties=layout.ties,
        ranks=memory.ranks(spec, model_args),
        weights_checkpoint_bytes=weights,
        checkpoint_bytes=checkpoint_bytes,
        kept_checkpoints=config.checkpoint.keep_latest_k or None,
        disk_bytes=_disk_bytes(config.checkpoint, checkpoint_bytes, size_of(frozen)[1]),
    )


def job_reference(config_file: str) -> ReferenceModel:
    """The names and shapes that a checkpoint of the job must have."""
    model = build_on_meta(*resolve_model(load_config(["--job.config_file", config_file])))
    return ReferenceModel.from_layout(config_file, plan_stages(model, 1))


def _disk_bytes(settings: Checkpoint, step_bytes: int, frozen_bytes: int) -> int | None:
    if not settings.keep_latest_k:
        return None
    linked = frozen_bytes if settings.link_frozen and "://" not in settings.folder else 0
    return (settings.keep_latest_k + 1) * (step_bytes - linked) + 2 * linked


def _main_dtype(parameters: Iterable[torch.Tensor]) -> str:
    return str(max(parameters, key=torch.numel).dtype).removeprefix("torch.")
