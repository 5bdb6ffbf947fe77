"""All that can be checked, and cached, before any rank waits for another."""

from importlib.util import find_spec

from stagewise.errors import ConfigError
from torchtitan.stagewise.config import JobConfig, check_world_size
from torchtitan.stagewise.data import prepare_data
from torchtitan.stagewise.models.registry import build_on_meta, resolve_model
from torchtitan.stagewise.parallel.stage_layout import layout_for
from torchtitan.stagewise.patches.device import check_enough_gpus, gpu_count
from torchtitan.stagewise.trainer import uses_our_data


def check_job(config: JobConfig, world_size: int, local_ranks: int) -> None:
    """Raise ``ConfigError`` or ``LayoutError`` unless the job can start."""
    if config.comm.mode != "default":
        raise ConfigError(
            f"comm.mode = {config.comm.mode!r} has no real ranks to audit. For a dry run, use `stagewise plan`."
        )
    check_world_size(config, world_size)
    check_enough_gpus(local_ranks)
    spec, model_args = resolve_model(config)
    _check_heads(config, model_args)
    _check_kernels(config, model_args)
    if config.validation.enable and spec.build_validator_fn is None:
        raise ConfigError(f"{config.model.name} has no validator in torchtitan. Turn validation.enable off.")
    layout_for(build_on_meta(spec, model_args), config)
    if uses_our_data(spec):
        prepare_data(config, model_args.vocab_size)  # type: ignore[attr-defined]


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
