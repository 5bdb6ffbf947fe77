"""The keys that torchtitan had between 2024 and 0.2.2, and what each one means today."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torchtitan.stagewise.config.settings import Setting

PP_DEGREE = "parallelism.pipeline_parallel_degree"
MICROBATCH_COUNTS = ("experimental.pipeline_parallel_microbatches", "parallelism.pipeline_parallel_microbatches")
_FLOAT8 = "quantize.linear.float8"
_MX = "quantize.linear.mx"


@dataclass(frozen=True)
class Renamed:
    """The same setting under a new key. With a ``kind``, the value had that type and ``to_value`` converts it."""

    key: str
    kind: Any = None
    to_value: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Derived:
    """A setting whose meaning depends on others. ``derive`` also gets the job's values, flags included."""

    kind: Any
    derive: Callable[[Setting, Mapping[str, Any]], dict[str, Any]]
    rereads: str | None = None
    """Today's key whose value meant something else beside this one."""


@dataclass(frozen=True)
class Retired:
    """A setting with no meaning today. ``consequence`` says what a user who set this value loses by that."""

    kind: Any
    consequence: Callable[[Any], str | None] = lambda value: None
    refusal: Callable[[Any], str | None] = lambda value: None
    """Why the job cannot run with this value: to ignore it would train another model."""


def _microbatch_size(count: Setting, job: Mapping[str, Any]) -> dict[str, Any]:
    batch = job["training.local_batch_size"]
    if job[PP_DEGREE] == 1 or batch < 1:
        return {}
    if count.value < 1 or batch % count.value:
        raise count.error(
            f"{count.key} = {count.value} does not cut a local batch of {batch} into equal parts. "
            f"Use a positive divisor of {batch}, or change the batch size."
        )
    return {"parallelism.pipeline_parallel_microbatch_size": batch // count.value}


def _data_parallel_degree(degree: Setting, job: Mapping[str, Any]) -> dict[str, Any]:
    if job.get("training.data_parallel_type") == "ddp":
        return {"parallelism.data_parallel_replicate_degree": degree.value}
    return {"parallelism.data_parallel_shard_degree": degree.value}


def _data_parallel_type(kind: Setting, job: Mapping[str, Any]) -> dict[str, Any]:
    if kind.value == "fsdp":
        return {}
    unsharded = {"parallelism.data_parallel_shard_degree": 1}
    if "training.data_parallel_degree" in job or job["parallelism.data_parallel_replicate_degree"] != 1:
        return unsharded
    return unsharded | {"parallelism.data_parallel_replicate_degree": job["parallelism.data_parallel_shard_degree"]}


def _interval(unit: Setting, job: Mapping[str, Any]) -> dict[str, Any]:
    if unit.value == "steps":
        return {}
    return {"checkpoint.interval_seconds": float(job["checkpoint.interval"]), "checkpoint.interval": 0}


def _float8(enable: Setting, job: Mapping[str, Any]) -> dict[str, Any]:
    converters = job["model.converters"]
    if bool(enable.value) == (_FLOAT8 in converters):
        return {}
    return {"model.converters": [*converters, _FLOAT8] if enable.value else [c for c in converters if c != _FLOAT8]}


def _other_norm(norm: str) -> str | None:
    if norm.endswith("rmsnorm"):
        return None
    return "Llama now always uses RMSNorm. Remove the key to train that model, which this job's checkpoints do not fit"


def _other_scaling(scaling: str) -> str | None:
    return None if scaling == "dynamic" else "float8 scaling is now always dynamic, so the losses will differ a little"


def _other_mask(mask: str) -> str | None:
    if mask == "causal":
        return None
    return "model.flavor now chooses the mask. Remove the key, and name a block-causal flavor such as 8B_flex"


def _module_name(path: str) -> str:
    return path.removeprefix("./").removesuffix(".py").rstrip("/").replace("/", ".")


def _opposite(key: str) -> Renamed:
    return Renamed(key, bool, lambda on: not on)


def _moved(old: str, new: str, *names: str) -> dict[str, Renamed]:
    return {f"{old}.{name}": Renamed(f"{new}.{name}") for name in names}


_FLOAT8_OPTIONS = ("enable_fsdp_float8_all_gather", "precompute_float8_dynamic_scale_for_fsdp")

OLD_KEYS: dict[str, Renamed | Derived | Retired] = {
    "job.use_for_integration_test": Retired(bool),
    "job.print_args": Renamed("job.print_config"),
    "model.tokenizer_path": Renamed("model.hf_assets_path"),
    "model.norm_type": Retired(
        Literal["rmsnorm", "compiled_rmsnorm", "fused_rmsnorm", "layernorm", "np_layernorm"], refusal=_other_norm
    ),
    "model.use_flex_attn": Retired(bool, lambda on: "model.flavor now chooses the attention kernel" if on else None),
    "model.attn_mask_type": Retired(Literal["causal", "block_causal"], refusal=_other_mask),
    "profiling.run_profiler": Renamed("profiling.enable_profiling"),
    "experimental.torch_spmd": Retired(bool),
    "lr_scheduler.lr_min": Renamed("lr_scheduler.min_lr_factor"),
    "optimizer.fused": Renamed("optimizer.implementation", bool, lambda fused: "fused" if fused else "foreach"),
    "training.batch_size": Renamed("training.local_batch_size"),
    "training.warmup_steps": Renamed("lr_scheduler.warmup_steps"),
    "training.compile": Renamed("compile.enable"),
    "training.data_parallel_degree": Derived(int, _data_parallel_degree),
    "training.data_parallel_type": Derived(Literal["fsdp", "ddp"], _data_parallel_type),
    "training.enable_loss_parallel": _opposite("parallelism.disable_loss_parallel"),
    **_moved("training", "parallelism", "tensor_parallel_degree", "disable_loss_parallel"),
    **_moved("training", "parallelism", "data_parallel_replicate_degree", "data_parallel_shard_degree"),
    **_moved("training", "parallelism", "pipeline_parallel_degree", "fsdp_reshard_after_forward"),
    **_moved("training", "debug", "seed", "deterministic"),
    "training.debug_moe_force_load_balance": Renamed("debug.moe_force_load_balance"),
    "training.fp8_linear": Derived(bool | Literal["", "dynamic"], _float8),
    "training.enable_fp8_linear": Derived(bool, _float8),
    "training.enable_float8_linear": Derived(bool, _float8),
    "float8.enable_float8_linear": Derived(bool, _float8),
    **_moved("training", _FLOAT8, *_FLOAT8_OPTIONS),
    **_moved("float8", _FLOAT8, *_FLOAT8_OPTIONS, "recipe_name", "filter_fqns", "emulate"),
    **_moved("quantize.dense.float8", _FLOAT8, *_FLOAT8_OPTIONS, "recipe_name", "filter_fqns", "emulate"),
    "float8.moe_fqns_prototype": Renamed("quantize.grouped_mm.float8.fqns"),
    "quantize.moe.float8.fqns": Renamed("quantize.grouped_mm.float8.fqns"),
    # Upstream's own jobs had this key for months, and no release read it.
    "float8.moe_fqns": Retired(list[str], lambda _: "to quantize experts, use quantize.grouped_mm.float8"),
    "float8.force_recompute_fp8_weight_in_bwd": Retired(bool),
    **_moved("mx", _MX, "filter_fqns", "mxfp8_dim1_cast_kernel_choice"),
    "mx.recipe_name": Renamed(f"{_MX}.recipe_name", str, lambda name: "mxfp8_cublas" if name == "mxfp8" else name),
    "mx.use_fp8_dim1_cast_triton_kernel": Renamed(
        f"{_MX}.mxfp8_dim1_cast_kernel_choice", bool, lambda triton: "triton" if triton else "torch"
    ),
    "mx.moe_fqns_prototype": Renamed("quantize.grouped_mm.mx.fqns"),
    **{f"float8.scaling_type_{tensor}": Retired(str, _other_scaling) for tensor in ("input", "weight", "grad_output")},
    **_moved("experimental", "parallelism", "pipeline_parallel_degree", "pipeline_parallel_split_points"),
    **_moved("experimental", "parallelism", "pipeline_parallel_schedule", "pipeline_parallel_schedule_csv"),
    **_moved("experimental", "parallelism", "context_parallel_degree", "context_parallel_rotate_method"),
    **_moved("experimental", "parallelism", "enable_async_tensor_parallel"),
    **dict.fromkeys(MICROBATCH_COUNTS, Derived(int, _microbatch_size)),
    "experimental.pipeline_parallel_split_mode": Retired(Literal["manual", "tracer"]),
    "experimental.enable_compiled_autograd": Retired(bool),
    "parallelism.enable_compiled_autograd": Retired(bool),
    "experimental.custom_model_path": Renamed("experimental.custom_import", str, _module_name),
    "experimental.custom_args_module": Renamed("job.custom_config_module"),
    "checkpoint.enable_checkpoint": Renamed("checkpoint.enable"),
    "checkpoint.interval_type": Derived(Literal["steps", "seconds"], _interval, rereads="checkpoint.interval"),
    "checkpoint.model_weights_only": Renamed("checkpoint.last_save_model_only"),
    "checkpoint.last_save_model_weights_only": Renamed("checkpoint.last_save_model_only"),
    "checkpoint.initial_load_model_weights_only": Renamed("checkpoint.initial_load_model_only"),
    "checkpoint.last_save_in_safetensors_format": Renamed("checkpoint.last_save_in_hf"),
    "validation.enabled": Renamed("validation.enable"),
    # These tune torchft, and `fault_tolerance.enable` is refused.
    "fault_tolerance.sync_steps": Retired(int),
    "fault_tolerance.should_quantize": Retired(bool),
    "fault_tolerance.fragment_sync_delay": Retired(int),
    "fault_tolerance.fragment_update_alpha": Retired(float),
    "metrics.enable_color_printing": _opposite("metrics.disable_color_printing"),
    "metrics.rank_0_only": _opposite("metrics.save_for_all_ranks"),
    "memory_estimation.enabled": Renamed("memory_estimation.enable"),
}

# Upstream no longer knows "float8", yet its own Llama 3 405B job still uses it.
_OLD_CONVERTERS = {
    "float8": _FLOAT8,
    "mx": _MX,
    "quantize.dense.float8": _FLOAT8,
    "quantize.moe.float8": "quantize.grouped_mm.float8",
}
# torch folded this schedule into the other.
OLD_SCHEDULES = {"FlexibleInterleaved1F1B": "Interleaved1F1B"}


def todays_converters(job: Mapping[str, Any]) -> list[str]:
    """One old converter did the work of two: it also quantized the experts, if the job named any."""
    names = []
    for name in job["model.converters"]:
        names.append(_OLD_CONVERTERS.get(name, name))
        experts = f"quantize.grouped_mm.{name}"
        if name in _OLD_CONVERTERS and job.get(f"{experts}.fqns") and experts not in job["model.converters"]:
            names.append(experts)
    return names


def same_value_key(key: str) -> str:
    """Today's key for one that was only renamed, so that it takes the same values. Otherwise ``key`` itself."""
    rule = OLD_KEYS.get(key)
    return rule.key if isinstance(rule, Renamed) and rule.kind is None else key


def old_defaults(file_keys: Mapping[str, Any], job: Mapping[str, Any]) -> dict[str, Any]:
    """What a 2024 file meant by leaving keys out, where today's default would do something else."""
    defaults = {}
    if "checkpoint.enable_checkpoint" in file_keys and job["checkpoint.enable"]:
        defaults["checkpoint.keep_latest_k"] = 0  # Today's default would delete checkpoints that the job used to keep.
    degree, batch = job[PP_DEGREE], job["training.local_batch_size"]
    old_pipeline = file_keys.keys() & {"experimental.pipeline_parallel_degree", "training.pipeline_parallel_degree"}
    if old_pipeline and 1 < degree <= batch and batch % degree == 0:
        defaults["parallelism.pipeline_parallel_microbatch_size"] = batch // degree
    return defaults
