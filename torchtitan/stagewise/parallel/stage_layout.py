"""A job's stage layout, from its ``[parallelism]`` settings."""

import math
from itertools import pairwise

import torch
from torch import nn
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.distributed.pipeline_parallel import generate_llm_fqn_per_model_part

from stagewise.errors import LayoutError
from stagewise.names import fold_names, format_bytes, suggest
from stagewise.pipeline import Layout, Workload, is_transformers_model, plan_stages, stage_sizes, stage_units
from stagewise.training import Schedule, default_layout, memory_of
from torchtitan.stagewise.config import JobConfig, ranks_needed
from torchtitan.stagewise.config.schema import Parallelism
from torchtitan.stagewise.models.transformers_model import decoder_layers, has_adapter
from torchtitan.stagewise.patches.device import gpu_count

_PEFT_PREFIX = "base_model.model."


def layout_for(model: nn.Module, config: JobConfig, world_size: int | None = None, device_bytes: int = 0) -> Layout:
    """Stages are balanced by time within the devices' memory, unless the config says where they begin.

    By default that is for the fewest ranks that run the job, on devices like this machine's.
    """
    settings = config.parallelism
    degree = settings.pipeline_parallel_degree
    if degree == 1:
        return plan_stages(model, 1)
    if config.model.name == "gpt_oss":
        raise LayoutError("upstream's gpt_oss cannot run as a stage. Set parallelism.pipeline_parallel_degree = 1.")
    schedule = Schedule(schedule_of(config), degree)
    modules = _chosen_modules(model, settings, schedule.stage_count)
    if modules and schedule.stage_count == degree != (count := len(modules)):
        raise LayoutError(
            f"the config makes {count} stages, but the {settings.pipeline_parallel_schedule} schedule runs one on each "
            f"of the {degree} pipeline ranks. Make {degree} stages, or use a looped schedule such as Interleaved1F1B."
        )
    if modules:
        layout = plan_stages(model, degree, placement=schedule.placement, modules=modules)
        _check_order(stage_units(model), layout)
    else:
        workload = workload_of(config, world_size or ranks_needed(config), device_bytes)
        layout = default_layout(model, schedule, microbatches_of(config), workload)
    if has_adapter(model):
        _check_every_stage_trains(model, layout)
    return layout


def schedule_of(config: JobConfig) -> str:
    """A schedule's name, or the path of a CSV file."""
    settings = config.parallelism
    if settings.pipeline_parallel_degree == 1:
        return "1F1B"
    return settings.pipeline_parallel_schedule_csv or settings.pipeline_parallel_schedule


def microbatches_of(config: JobConfig) -> int:
    """In one pass of the schedule."""
    settings = config.parallelism
    if settings.pipeline_parallel_degree == 1:
        return 1
    return config.training.local_batch_size // settings.pipeline_parallel_microbatch_size


def workload_of(config: JobConfig, world_size: int, device_bytes: int = 0) -> Workload:
    training, degrees = config.training, degrees_of(config, world_size)
    given = int(config.parallelism.pipeline_parallel_device_memory_gib * 2**30)
    return Workload(
        length=training.seq_len,
        tokens=training.local_batch_size // microbatches_of(config) * training.seq_len // degrees["cp"],
        recomputes=config.activation_checkpoint.mode == "full",
        compute_bytes=TORCH_DTYPE_MAP[training.mixed_precision_param].itemsize,
        fsdp_degree=degrees["dp_shard"] * degrees["cp"],
        tp_degree=degrees["tp"],
        device_bytes=given or device_bytes or memory_of(torch.device("cuda:0" if gpu_count() else "cpu")),
    )


def degrees_of(config: JobConfig, world_size: int) -> dict[str, int]:
    settings = config.parallelism
    degrees = {
        "pp": settings.pipeline_parallel_degree,
        "dp_replicate": settings.data_parallel_replicate_degree,
        "dp_shard": settings.data_parallel_shard_degree,
        "cp": settings.context_parallel_degree,
        "tp": settings.tensor_parallel_degree,
    }
    rest = world_size // abs(math.prod(degrees.values()))
    for name, degree in degrees.items():
        if degree == -1:
            degrees[name] = rest
    return degrees | {"ep": settings.expert_parallel_degree}


def parameter_count(model: nn.Module) -> str:
    """Such as "139,399,488 parameters, of which 4,884,480 train"."""
    total = sum(parameter.numel() for parameter in model.parameters())
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return f"{total:,} parameters" + (f", of which {trained:,} train" if trained < total else "")


def stage_table(model: nn.Module, layout: Layout) -> str:
    rows = [("stage", "rank", "modules", "parameters", "bytes")]
    for stage, size in zip(layout.stages, stage_sizes(model, layout), strict=True):
        modules = ", ".join(fold_names(stage.modules))
        rows.append((str(stage.index), str(stage.rank), modules, f"{size.parameters:,}", format_bytes(size.bytes)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, ">><>>", widths, strict=True))
        for row in rows
    ]
    return "\n".join([*lines, *(f"tied: {' = '.join(tie)}" for tie in layout.ties)])


def _check_order(units: list[str], layout: Layout) -> None:
    """A stage runs whatever it holds, so modules that are dealt out of order would make another network."""
    placed = [(unit, stage.index) for unit in units if (stage := layout.owner(unit))]
    for (first, its_stage), (second, next_stage) in pairwise(placed):
        if next_stage < its_stage:
            raise LayoutError(
                f"parallelism.module_fqns_per_model_part: {second} is on stage {next_stage}, ahead of {first} on "
                f"stage {its_stage}, but the model runs it later. Keep the order {', '.join(fold_names(units))}."
            )


def _check_every_stage_trains(model: nn.Module, layout: Layout) -> None:
    """Upstream builds an optimizer for each stage, and torch refuses one without parameters."""
    parameters = model.named_parameters(remove_duplicate=False)
    training = {layout.owner(name) for name, parameter in parameters if parameter.requires_grad}
    for stage in layout.stages:
        if stage not in training:
            raise LayoutError(
                f"stage {stage.index} ({', '.join(fold_names(stage.modules))}) would have nothing to train. Add one of "
                "its layers to lora.target_modules, or give it a layer that has an adapter."
            )


def _chosen_modules(model: nn.Module, settings: Parallelism, default_count: int) -> list[list[str]] | None:
    if settings.module_fqns_per_model_part:
        return [_with_prefix(model, names) for names in settings.module_fqns_per_model_part]
    if settings.pipeline_parallel_split_points:
        return _cut_at(stage_units(model), _with_prefix(model, settings.pipeline_parallel_split_points))
    per_stage = settings.pipeline_parallel_layers_per_stage
    ends = settings.pipeline_parallel_first_stage_less_layers, settings.pipeline_parallel_last_stage_less_layers
    layers = len(_layer_names(model))
    if per_stage is None and ends == (1, 1):
        if not 0 < layers < default_count:  # Each balanced stage has a layer.
            return None
        if default_count > layers + 2:
            raise LayoutError(
                f"{default_count} stages (pipeline_parallel_degree = {settings.pipeline_parallel_degree}, "
                f"{settings.pipeline_parallel_schedule} schedule) are more than the model's {layers} layers, its "
                "embedding and its head. Lower the degree."
            )
    count = math.ceil((layers + sum(ends)) / per_stage) if per_stage else default_count
    try:
        stages = generate_llm_fqn_per_model_part(count, layers, *ends)
    except ValueError as error:
        raise LayoutError(
            f"{layers} layers cannot be laid out as the pipeline_parallel_*_layers settings ask: {error} "
            "Change them, or leave them out to have the stages balanced."
        ) from None
    return _under_own_names(model, stages) if is_transformers_model(model) else stages


def _with_prefix(model: nn.Module, names: list[str]) -> list[str]:
    """A job names modules as its base model does, or as peft does."""
    return [_PEFT_PREFIX + name.removeprefix(_PEFT_PREFIX) for name in names] if has_adapter(model) else names


def _layer_names(model: nn.Module) -> list[str]:
    if is_transformers_model(model):
        return list(decoder_layers(model))
    return [f"layers.{number}" for number in range(len(getattr(model, "layers", ())))]


def _under_own_names(model: nn.Module, stages: list[list[str]]) -> list[list[str]]:
    """Stages with as many layers each as ``stages``, which are in torchtitan's names."""
    units, layers = stage_units(model), _layer_names(model)
    points = []
    for first, *_ in stages[1:]:
        if first.startswith("layers."):
            points.append(layers[int(first.removeprefix("layers."))])
        else:
            points.append(units[units.index(layers[-1]) + 1])
    return _cut_at(units, points)


def _cut_at(units: list[str], points: list[str]) -> list[list[str]]:
    for point in points:
        if point not in units[1:]:
            raise LayoutError(
                f"parallelism.pipeline_parallel_split_points: no stage can begin at {point!r}."
                f"{suggest(point, units[1:])} The model has {', '.join(fold_names(units))}."
            )
    cuts = sorted({0, *map(units.index, points), len(units)})
    return [units[start:end] for start, end in pairwise(cuts)]
