"""The values that each key allows, whatever the other keys say."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torchtitan.stagewise.config.schema import ALL_LINEAR
from torchtitan.stagewise.config.settings import Problem, as_toml


class _Limit(NamedTuple):
    allows: Callable[[Any], bool]
    wanted: str


_POSITIVE = _Limit(lambda value: 0 < value < math.inf, "above 0")
_NOT_NEGATIVE = _Limit(lambda value: 0 <= value < math.inf, "0 or more")
_POSITIVE_OR_AUTO = _Limit(lambda value: value > 0 or value == -1, "above 0, or -1")
_FRACTION = _Limit(lambda value: 0 <= value <= 1, "from 0 to 1")
_BELOW_ONE = _Limit(lambda value: 0 <= value < 1, "at least 0 and below 1")
_NOT_EMPTY = _Limit(bool, "filled in")

_LIMITS = {
    "job.dump_folder": _Limit(bool, 'a folder; "." is the current one'),
    "profiling.profile_freq": _POSITIVE,
    "profiling.profiler_active": _POSITIVE,
    "profiling.profiler_warmup": _NOT_NEGATIVE,
    "metrics.log_freq": _POSITIVE,
    "model.name": _NOT_EMPTY,
    "model.flavor": _NOT_EMPTY,
    "model.dropout": _BELOW_ONE,
    "lora.rank": _Limit(lambda value: value >= 0, "above 0, or 0 to train all weights"),
    "lora.alpha": _POSITIVE,
    "lora.dropout": _BELOW_ONE,
    "lora.target_modules": _Limit(
        lambda names: names == [ALL_LINEAR] or (bool(names) and ALL_LINEAR not in names),
        f'either ["{ALL_LINEAR}"] or the names of layers, such as ["q_proj", "v_proj"]',
    ),
    "optimizer.lr": _NOT_NEGATIVE,
    "optimizer.beta1": _BELOW_ONE,
    "optimizer.beta2": _BELOW_ONE,
    "optimizer.eps": _NOT_NEGATIVE,
    "optimizer.weight_decay": _NOT_NEGATIVE,
    "lr_scheduler.warmup_steps": _NOT_NEGATIVE,
    "lr_scheduler.total_steps": _POSITIVE,
    "lr_scheduler.decay_ratio": _FRACTION,
    "lr_scheduler.min_lr_factor": _FRACTION,
    "training.dataset": _NOT_EMPTY,
    "training.local_batch_size": _POSITIVE,
    "training.global_batch_size": _POSITIVE_OR_AUTO,
    "training.seq_len": _POSITIVE,
    "training.max_norm": _Limit(
        lambda value: value > 0, "above 0, or every gradient becomes 0; inf turns clipping off"
    ),
    "training.steps": _POSITIVE,
    "training.gc_freq": _POSITIVE,
    "training.dataloader.num_workers": _NOT_NEGATIVE,
    "training.dataloader.prefetch_factor": _POSITIVE,
    "parallelism.data_parallel_replicate_degree": _POSITIVE_OR_AUTO,
    "parallelism.data_parallel_shard_degree": _POSITIVE_OR_AUTO,
    "parallelism.tensor_parallel_degree": _POSITIVE,
    "parallelism.context_parallel_degree": _POSITIVE,
    "parallelism.expert_parallel_degree": _POSITIVE,
    "parallelism.expert_tensor_parallel_degree": _POSITIVE,
    "parallelism.pipeline_parallel_degree": _POSITIVE,
    "parallelism.pipeline_parallel_device_memory_gib": _NOT_NEGATIVE,
    "parallelism.pipeline_parallel_microbatch_size": _POSITIVE,
    "parallelism.pipeline_parallel_layers_per_stage": _POSITIVE,
    "parallelism.pipeline_parallel_first_stage_less_layers": _NOT_NEGATIVE,
    "parallelism.pipeline_parallel_last_stage_less_layers": _NOT_NEGATIVE,
    "parallelism.module_fqns_per_model_part": _Limit(
        lambda stages: bool(stages) and all(stages), "a list of stages, each with at least one module"
    ),
    "checkpoint.interval": _NOT_NEGATIVE,
    "checkpoint.interval_seconds": _NOT_NEGATIVE,
    "checkpoint.keep_latest_k": _Limit(lambda value: value >= 0, "above 0, or 0 to keep all"),
    "checkpoint.local_folder": _Limit(lambda value: "://" not in value, "a folder on the node's own disk"),
    "checkpoint.local_interval": _NOT_NEGATIVE,
    "checkpoint.keep_every": _NOT_NEGATIVE,
    "checkpoint.keep_best": _NOT_NEGATIVE,
    "checkpoint.load_step": _Limit(lambda value: value >= -1, "a step, or -1 for the newest"),
    "checkpoint.timeout_seconds": _POSITIVE,
    "activation_checkpoint.selective_ac_option": _Limit(
        lambda value: value == "op" or (value.isascii() and value.isdigit()), '"op", or a number of layers such as "2"'
    ),
    "activation_checkpoint.memory_budget": _FRACTION,
    "comm.init_timeout_seconds": _POSITIVE,
    "comm.join_timeout_seconds": _POSITIVE,
    "comm.train_timeout_seconds": _POSITIVE,
    "comm.trace_buf_size": _NOT_NEGATIVE,
    "fault_tolerance.enable": _Limit(lambda on: not on, "false: Stagewise does not support torchft"),
    "validation.local_batch_size": _POSITIVE,
    "validation.seq_len": _POSITIVE,
    "validation.freq": _POSITIVE,
    "validation.steps": _POSITIVE_OR_AUTO,
    "validation.dataloader.num_workers": _NOT_NEGATIVE,
    "validation.dataloader.prefetch_factor": _POSITIVE,
    "debug.seed": _Limit(lambda value: 0 <= value < 2**64, "from 0 to 2**64 - 1"),
}


def limit_problems(values: Mapping[str, Any]) -> Iterator[Problem]:
    for key, limit in _LIMITS.items():
        if values[key] is not None and not limit.allows(values[key]):
            yield Problem((key,), f"{key} = {as_toml(values[key])} must be {limit.wanted}.")
    if "://" in values["job.dump_folder"]:
        # The URL is not repeated, as it may hold a password.
        yield Problem(
            ("job.dump_folder",),
            "job.dump_folder holds logs and traces, so it must be a local folder, not a URL. "
            "To keep checkpoints there, give the URL as checkpoint.folder.",
        )
