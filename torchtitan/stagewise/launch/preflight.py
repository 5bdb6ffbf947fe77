"""All that can be checked, and cached, before any rank waits for another."""

import logging
from importlib.util import find_spec

import psutil
import torch
from torchtitan.components.tokenizer import build_hf_tokenizer
from torchtitan.components.validate import build_validator
from torchtitan.config import TORCH_DTYPE_MAP
from torchtitan.protocols.model import BaseModelArgs
from torchtitan.protocols.train_spec import TrainSpec

from stagewise.errors import ConfigError
from stagewise.names import format_bytes
from stagewise.training import Schedule
from torchtitan.stagewise.config import JobConfig, check_registered_names, check_world_size
from torchtitan.stagewise.convert.to_hf import check_last_export
from torchtitan.stagewise.data import prepare_data
from torchtitan.stagewise.models.registry import build_on_meta, resolve_model
from torchtitan.stagewise.models.transformers_model import TransformersArgs, check_transformers_job
from torchtitan.stagewise.parallel.memory import JobMemory
from torchtitan.stagewise.parallel.stage_layout import layout_for, schedule_of
from torchtitan.stagewise.patches.device import check_enough_gpus, gpu_count
from torchtitan.stagewise.state.saved_adapter import check_saved_adapter
from torchtitan.stagewise.trainer import uses_our_data

logger = logging.getLogger("stagewise")

_GPU_OVERHEAD_BYTES = 2 * 2**30
"""An allowance for the CUDA context, NCCL's buffers and the allocator's slack."""


def check_job(config: JobConfig, world_size: int, local_ranks: int, *, estimate_memory: bool = False) -> None:
    """Raise ``ConfigError`` or ``LayoutError`` unless the job can start.

    Args:
        estimate_memory: Also warn if it will not fit. That can take seconds, so the launcher asks, and no rank does.
    """
    if shortfall := check_layout(config, world_size, local_ranks, estimate_memory=estimate_memory):
        logger.warning(
            "This job will not fit: %s. Use more ranks, a smaller microbatch, a shorter training.seq_len or "
            "--activation_checkpoint.mode full. `stagewise plan` shows the memory of each rank.",
            shortfall,
        )
    spec, model_args = resolve_model(config)
    if uses_our_data(spec):
        custom = None if spec.build_tokenizer_fn in (None, build_hf_tokenizer) else spec.build_tokenizer_fn
        prepare_data(config, model_args.vocab_size, custom(config) if custom else None)  # type: ignore[attr-defined]


def check_layout(config: JobConfig, world_size: int, local_ranks: int, *, estimate_memory: bool) -> str | None:
    """The checks that need no data. Returns what the job lacks in memory, if that was estimated."""
    if config.comm.mode != "default":
        raise ConfigError(
            f"comm.mode = {config.comm.mode!r} has no real ranks to audit. For a dry run, use `stagewise plan`."
        )
    check_world_size(config, world_size)
    check_enough_gpus(local_ranks)
    spec, model_args = resolve_model(config)
    check_registered_names(config, spec)
    model = build_on_meta(spec, model_args, TORCH_DTYPE_MAP[config.training.dtype])
    if isinstance(model_args, TransformersArgs):
        check_transformers_job(model, model_args, config)
        check_saved_adapter(config, model_args.adapter)
    check_last_export(config, spec, model_args, model)
    _check_heads(config, model_args)
    _check_kernels(config, model_args)
    if config.validation.enable and spec.build_validator_fn is None:
        raise ConfigError(f"{config.model.name} has no validator in torchtitan. Turn validation.enable off.")
    calls_model_itself = config.validation.enable and spec.build_validator_fn is not build_validator
    if calls_model_itself and (
        config.parallelism.pipeline_parallel_degree > 1 or isinstance(model_args, TransformersArgs)
    ):
        raise ConfigError(
            f"The validator of {config.model.name} calls the model as torchtitan does, which a pipeline and a model of "
            "transformers do not allow. Give the TrainSpec torchtitan's build_validator, or turn validation.enable off."
        )
    layout = layout_for(model, config, world_size)
    Schedule(schedule_of(config), layout.pp_degree).check(layout)
    if not estimate_memory:
        return None
    return _shortfall(JobMemory(model, layout, config, world_size), spec, model_args, local_ranks)


def _shortfall(memory: JobMemory, spec: TrainSpec, model_args: BaseModelArgs, local_ranks: int) -> str | None:
    if gpu_count():
        available = torch.cuda.get_device_properties(0).total_memory - _GPU_OVERHEAD_BYTES
        where = "a GPU here has for tensors"
    else:
        available = psutil.virtual_memory().total // local_ranks
        where = "each rank has of this machine's memory"
    if memory.upper_bound() <= available:
        return None
    worst = max(memory.ranks(spec, model_args), key=lambda rank: rank.peak_bytes or rank.total_bytes)
    if (needed := worst.peak_bytes or worst.total_bytes) <= available:
        return None
    return (
        f"pipeline rank {worst.rank} needs about {format_bytes(needed)} ({format_bytes(worst.total_bytes)} of weights, "
        f"gradients and optimizer state), more than the {format_bytes(available)} that {where}"
    )


def _check_kernels(config: JobConfig, model_args: object) -> None:
    settings, attention = config.parallelism, getattr(model_args, "attn_type", "sdpa")
    quantized = [name for name in config.model.converters if name.startswith("quantize.")]
    if quantized and not find_spec("torchao"):
        raise ConfigError(f"{quantized[0]} needs torchao. Install it, or take that out of model.converters.")
    deep_ep = settings.expert_parallel_degree > 1 and settings.expert_parallel_comm_backend == "deepep"
    on_gpus_only = {
        "parallelism.context_parallel_degree above 1": settings.context_parallel_degree > 1,
        "parallelism.expert_parallel_comm_backend = 'deepep'": deep_ep,
        f"{config.model.name} {config.model.flavor}, with its {attention} attention,": attention != "sdpa",
        "float8 without quantize.linear.float8.emulate": quantized and not config.quantize.linear.float8.emulate,
    }
    if not gpu_count() and (feature := next(filter(on_gpus_only.get, on_gpus_only), None)):
        raise ConfigError(f"{feature} has no CPU kernel, and this machine has no GPU. Change that to run here.")


def _check_heads(config: JobConfig, model_args: object) -> None:
    degree = config.parallelism.tensor_parallel_degree
    heads = getattr(model_args, "n_kv_heads", None) or getattr(model_args, "n_heads", degree)
    if heads % degree:
        raise ConfigError(
            f"parallelism.tensor_parallel_degree = {degree} does not divide the model's {heads} key-value heads. "
            f"Choose a divisor of {heads}."
        )
