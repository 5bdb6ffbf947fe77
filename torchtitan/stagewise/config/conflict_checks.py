"""Settings that are each valid but cannot be used together. Upstream finds these late, or never."""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torchtitan.stagewise.config.parallel_degrees import ranks_needed, world_size_problems
from torchtitan.stagewise.config.pipeline_schedules import NEED_A_CSV, unmet_demand
from torchtitan.stagewise.config.schema import JobConfig
from torchtitan.stagewise.config.settings import Problem

_PP = "parallelism.pipeline_parallel_degree"
_TP = "parallelism.tensor_parallel_degree"
_CP = "parallelism.context_parallel_degree"
_EP = "parallelism.expert_parallel_degree"
_ETP = "parallelism.expert_tensor_parallel_degree"
_SHARD = "parallelism.data_parallel_shard_degree"
_REPLICATE = "parallelism.data_parallel_replicate_degree"
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_CSV = "parallelism.pipeline_parallel_schedule_csv"
_ENABLE = "checkpoint.enable"
_IN_HF = "checkpoint.initial_load_in_hf"
_INITIAL = "checkpoint.initial_load_path"
_RANDOM = "model.random_weights"
_LORA = "lora.rank"
_BATCH = "training.local_batch_size"
_MICROBATCH = "parallelism.pipeline_parallel_microbatch_size"

# A switch, the switch that it needs, and why.
_NEEDS = (
    ("checkpoint.last_save_in_hf", "checkpoint.last_save_model_only", "the Hugging Face format holds weights only"),
    ("checkpoint.initial_load_in_hf", "checkpoint.initial_load_model_only", "that format holds weights only"),
    ("checkpoint.load_only", "checkpoint.enable", "the job's folder is not read without it"),
    ("checkpoint.create_seed_checkpoint", "checkpoint.enable", "nothing is saved without it"),
)

Values = Mapping[str, Any]


def combination_problems(config: JobConfig, job: Values) -> Iterator[Problem]:
    """``job`` holds the values of ``config`` by dotted key."""
    for rule in (
        _checkpoints,
        _first_weights,
        _lora,
        _best_steps,
        _degrees,
        _sequences,
        _pipeline,
        _optimizer,
        _schedule,
        _validation,
        _compilation,
        _workers,
        _profiler,
    ):
        yield from rule(job)
    # More ranks only make the batch harder to divide, so what fails on the fewest fails on any number.
    yield from world_size_problems(config, ranks_needed(config))


def overruled_settings(job: Values, written: Collection[str]) -> Iterator[Problem]:
    """Values that would have no effect. As defaults they are fine, but a user who wrote one expects it to hold."""
    if _IN_HF in written and not job[_IN_HF] and _loads_pretrained_flavor(job):
        yield Problem(
            (_IN_HF, "model.flavor"),
            f'model.flavor = "pretrained" loads its weights, and {_IN_HF} = false does not stop that. '
            f"Drop the key, or add --{_RANDOM} to train from scratch.",
        )
    if _LORA not in written and (idle := [key for key in written if key.startswith("lora.")]):
        yield Problem(
            (idle[0], _LORA), f"{idle[0]} has no effect without {_LORA}: all weights would train. Add --{_LORA} 16."
        )
    early, limit = "optimizer.early_step_in_backward", "training.max_norm"
    if job[early] and limit in written and job[limit] != math.inf:
        yield Problem(
            (early, limit),
            f"{early} applies each gradient before their norm is known, so {limit} = {job[limit]} cannot clip them. "
            f"Turn it off, or add --{limit} inf.",
        )


def idle_settings(job: Values) -> Iterator[str]:
    """Settings that are legal, but do not do what their user must expect."""
    if job["memory_estimation.enable"]:
        yield "memory_estimation.enable is ignored: only a script in torchtitan's repository reads it."


def _checkpoints(job: Values) -> Iterator[Problem]:
    for switch, needed, reason in _NEEDS:
        if job[switch] and not job[needed]:
            yield Problem((switch, needed), f"{switch} needs {needed}, because {reason}. Add --{needed}.")
    step = "checkpoint.load_step"
    if job[step] != -1 and not job[_ENABLE]:
        yield Problem((step, _ENABLE), f"{step} needs {_ENABLE}, because the job's folder is not read without it.")
    seed = "checkpoint.create_seed_checkpoint"
    if job[seed] and job["checkpoint.load_only"]:
        yield Problem((seed, "checkpoint.load_only"), f"{seed} saves, which checkpoint.load_only forbids. Drop one.")
    if job[seed] and (split := [key for key in (_PP, _REPLICATE, _SHARD, _CP, _TP, _EP, _ETP) if job[key] > 1]):
        flags = " ".join(f"--{key} 1" for key in split)
        yield Problem((seed, *split), f"{seed} builds the whole model on one rank. Add {flags}.")


def _first_weights(job: Values) -> Iterator[Problem]:
    for source in (_IN_HF, _INITIAL):
        if job[_RANDOM] and job[source]:
            yield Problem((_RANDOM, source), f"{_RANDOM} and {source} both say which weights to start from. Keep one.")
    quantized = "checkpoint.initial_load_in_hf_quantized"
    if job[quantized] and not (job[_IN_HF] or _loads_pretrained_flavor(job)):
        yield Problem(
            (quantized, _IN_HF), f"{quantized} needs {_IN_HF}, because no other format is quantized. Add --{_IN_HF}."
        )


def _lora(job: Values) -> Iterator[Problem]:
    if not job[_LORA]:
        return
    if job[_RANDOM]:
        yield Problem((_LORA, _RANDOM), f"{_LORA} would freeze the model's weights, and {_RANDOM} is on. Drop one.")
    base = "model.hf_assets_path"
    if job[_IN_HF] and job[_INITIAL] not in (None, "", job[base]):
        yield Problem(
            (_LORA, _IN_HF, _INITIAL),
            f"an adapter is exported for the model at {base}, so it cannot train on the weights at {_INITIAL}. "
            f"Give that model as {base}, and drop {_INITIAL}.",
        )


def _loads_pretrained_flavor(job: Values) -> bool:
    return job["model.flavor"].lower() == "pretrained" and not job[_INITIAL] and not job[_RANDOM]


def _best_steps(job: Values) -> Iterator[Problem]:
    by, interval, every = "checkpoint.keep_best_by", "checkpoint.interval", "validation.freq"
    if not job["checkpoint.keep_best"] or job[by] != "val_loss":
        return
    if not job["validation.enable"]:
        yield Problem((by, "validation.enable"), f'{by} = "val_loss" needs validation. Add --validation.enable.')
    last = job["training.steps"]
    first_with_both = math.lcm(job[interval], job[every]) if job[interval] else math.inf
    if first_with_both > last and last % job[every] and last > 1:
        yield Problem(
            (by, interval, every),
            f'{by} = "val_loss" would keep nothing: with {interval} = {job[interval]} and {every} = {job[every]}, '
            f"none of the {last} steps is both saved and validated. Give the two the same value.",
        )


def _degrees(job: Values) -> Iterator[Problem]:
    if job[_REPLICATE] == job[_SHARD] == -1:
        yield Problem((_REPLICATE, _SHARD), f"{_REPLICATE} and {_SHARD} cannot both be -1. Give one a number.")
    if job[_EP] > 1 and job[_ETP] not in (1, job[_TP]):
        yield Problem((_ETP, _TP), f"{_ETP} = {job[_ETP]} must be 1 or equal {_TP} = {job[_TP]}.")
    ranks, experts = job[_SHARD] * job[_CP] * job[_TP], job[_EP] * job[_ETP]
    if job[_SHARD] != -1 and ranks % experts:
        yield Problem(
            (_EP, _ETP, _SHARD, _CP, _TP),
            f"{_EP} x {_ETP} = {experts} must divide the product of the shard, context and tensor degrees, "
            f"which is {ranks}. Set {_SHARD} to -1, or lower {_EP}.",
        )


def _sequences(job: Values) -> Iterator[Problem]:
    divisor = 2 * job[_CP] * job[_TP]  # Upstream asks for the 2 even without context parallelism.
    for key in ("training.seq_len", "validation.seq_len") if job["validation.enable"] else ("training.seq_len",):
        if job[key] % divisor and (key == "training.seq_len" or divisor > 2):
            yield Problem(
                (key, _TP, _CP),
                f"{key} = {job[key]} must be a multiple of {divisor} (2 x {_TP} x {_CP}). "
                f"Use {math.ceil(job[key] / divisor) * divisor}.",
            )


def _pipeline(job: Values) -> Iterator[Problem]:
    points, modules = "parallelism.pipeline_parallel_split_points", "parallelism.module_fqns_per_model_part"
    if job[points] and job[modules]:
        yield Problem((points, modules), f"{points} and {modules} both say where to split the model. Keep one.")
    if job[_PP] == 1:
        return
    if job[_CSV] and not os.path.isfile(job[_CSV]):
        yield Problem((_CSV,), f"{_CSV} = {job[_CSV]!r} is not a file.")
    if job[_SCHEDULE] in NEED_A_CSV and not job[_CSV]:
        yield Problem((_SCHEDULE,), f"{_SCHEDULE} = {job[_SCHEDULE]!r} needs {_CSV}. Give the file, or use '1F1B'.")
    overlapped = job["parallelism.pipeline_parallel_expert_parallel_overlap"] and job[_EP] > 1
    if overlapped and job[_SCHEDULE] == "DualPipeV" and job["activation_checkpoint.mode"] != "none":
        yield Problem(
            (_SCHEDULE, _EP, "activation_checkpoint.mode"),
            f"DualPipeV with {_EP} above 1 cannot recompute activations. Add --activation_checkpoint.mode none.",
        )
    yield from _microbatches(job)


def _microbatches(job: Values) -> Iterator[Problem]:
    batch, size = job[_BATCH], job[_MICROBATCH]

    def demand(size: int) -> str | None:
        return None if job[_CSV] else unmet_demand(job[_SCHEDULE], batch // size, job[_PP])

    if batch % size:
        fault = f"{_BATCH} = {batch} is not a multiple of {_MICROBATCH} = {size}"
    elif unmet := demand(size):
        fault = (
            f"{job[_SCHEDULE]} with {_PP} = {job[_PP]} needs {unmet}, "
            f"but {_BATCH} = {batch} and {_MICROBATCH} = {size} give {batch // size}"
        )
    else:
        return
    smaller = next((other for other in range(min(size, batch), 0, -1) if batch % other == 0 and not demand(other)), 0)
    one_round = 2 * job[_PP] * size if job[_SCHEDULE] == "DualPipeV" else job[_PP] * size
    mend = f"--{_MICROBATCH} {smaller}" if smaller else f"--{_BATCH} {math.ceil(batch / one_round) * one_round}"
    yield Problem((_BATCH, _MICROBATCH, _SCHEDULE, _PP), f"{fault}. Try {mend}.")


def _optimizer(job: Values) -> Iterator[Problem]:
    early = "optimizer.early_step_in_backward"
    for degree in (_PP, _EP):
        if job[early] and job[degree] > 1:
            yield Problem((early, degree), f"{early} does not work with {degree} = {job[degree]}. Turn it off.")


def _schedule(job: Values) -> Iterator[Problem]:
    steps, total = "training.steps", "lr_scheduler.total_steps"
    if job[total] is not None and job[steps] > job[total]:
        yield Problem(
            (steps, total),
            f"{steps} = {job[steps]} goes past {total} = {job[total]}, where a decaying LR would turn negative. "
            f"Add --{total} {job[steps]}, which moves the decay too.",
        )


def _validation(job: Values) -> Iterator[Problem]:
    if not job["validation.enable"]:
        return
    length, trained = "validation.seq_len", "training.seq_len"
    if job[length] > job[trained]:
        yield Problem(
            (length, trained),
            f"{length} = {job[length]} is above {trained} = {job[trained]}, which the model is built for. Lower it.",
        )
    batch, microbatches = "validation.local_batch_size", job[_BATCH] // job[_MICROBATCH]
    if job[_PP] > 1 and job[batch] % microbatches:
        yield Problem(
            (batch, _BATCH, _MICROBATCH),
            f"{batch} = {job[batch]} must be a multiple of the {microbatches} microbatches that the pipeline runs. "
            f"Use {math.ceil(job[batch] / microbatches) * microbatches}.",
        )


def _compilation(job: Values) -> Iterator[Problem]:
    if job["compile.enable"] and "model" in job["compile.components"]:
        return
    users = {
        "parallelism.enable_async_tensor_parallel": job["parallelism.enable_async_tensor_parallel"] and job[_TP] > 1,
        "activation_checkpoint.mode": job["activation_checkpoint.mode"] == "memory_budget",
    }
    for key in filter(users.get, users):
        yield Problem(
            (key, "compile.enable", "compile.components"),
            f"this {key} needs a compiled model. Add --compile.enable, with 'model' among compile.components.",
        )


def _workers(job: Values) -> Iterator[Problem]:
    for section in ("training", "validation") if job["validation.enable"] else ("training",):
        workers = f"{section}.dataloader.num_workers"
        for key in (f"{section}.dataloader.persistent_workers", f"{section}.dataloader.prefetch_factor"):
            if job[key] and not job[workers]:
                yield Problem((key, workers), f"{key} needs worker processes. Set {workers} above 0, or drop it.")


def _profiler(job: Values) -> Iterator[Problem]:
    period, warmup, active = "profiling.profile_freq", "profiling.profiler_warmup", "profiling.profiler_active"
    if job["profiling.enable_profiling"] and job[period] < (least := job[warmup] + job[active]):
        yield Problem(
            (period, warmup, active), f"{period} = {job[period]} must be at least {least} ({warmup} + {active})."
        )
