"""How the parallel degrees of a job relate to its number of ranks."""

import math
from collections.abc import Iterator
from itertools import chain

from torchtitan.stagewise.config.schema import JobConfig, Parallelism
from torchtitan.stagewise.config.settings import Problem

_REPLICATE = "parallelism.data_parallel_replicate_degree"
_SHARD = "parallelism.data_parallel_shard_degree"


def ranks_needed(config: JobConfig) -> int:
    """The fewest ranks that run the job. A degree of -1 takes up any multiple of that."""
    return math.prod(_least_degrees(config.parallelism).values())


def check_world_size(config: JobConfig, world_size: int) -> None:
    """Raise `ConfigError` unless the job can run on ``world_size`` ranks."""
    for problem in chain(world_size_problems(config, world_size), _accumulation_problems(config, world_size)):
        raise problem.error({}, config.job.config_file or "the default job")


def world_size_problems(config: JobConfig, world_size: int) -> Iterator[Problem]:
    degrees, needed = _least_degrees(config.parallelism), ranks_needed(config)
    stretches = -1 in (config.parallelism.data_parallel_shard_degree, config.parallelism.data_parallel_replicate_degree)
    if world_size < needed or world_size % needed or (world_size > needed and not stretches):
        product = " x ".join(f"{key} = {degree}" for key, degree in degrees.items() if degree > 1)
        yield Problem(
            tuple(degrees),
            f"the job needs {_ranks(needed)}{' or a multiple of that' if stretches else ''} "
            f"({product or 'every degree is 1'}), but was started with {world_size}. "
            f"Start {needed} (NGPU={needed} on one node), or change the degrees so that their product is {world_size}.",
        )
    elif config.checkpoint.create_seed_checkpoint and world_size > 1:
        yield Problem(
            ("checkpoint.create_seed_checkpoint",),
            f"checkpoint.create_seed_checkpoint runs on 1 rank, not {world_size}. Start it with NGPU=1.",
        )
    else:
        yield from _batch_problems(config, _data_parallel_degree(config, world_size))


def data_parallel_degrees(config: JobConfig, world_size: int) -> tuple[int, int]:
    """The replicate and the shard degree on ``world_size`` ranks, with a number in the place of -1."""
    degrees, total = _least_degrees(config.parallelism), _data_parallel_degree(config, world_size)
    if config.parallelism.data_parallel_replicate_degree == -1:
        return total // degrees[_SHARD], degrees[_SHARD]
    return degrees[_REPLICATE], total // degrees[_REPLICATE]


def fill_in_replicas(config: JobConfig, world_size: int) -> None:
    """Turn a replicate degree of -1 into a number, as upstream does only for the shard degree."""
    if config.parallelism.data_parallel_replicate_degree == -1 and world_size % ranks_needed(config) == 0:
        config.parallelism.data_parallel_replicate_degree = world_size // ranks_needed(config)


def _batch_problems(config: JobConfig, data_parallel: int) -> Iterator[Problem]:
    local, total = config.training.local_batch_size, config.training.global_batch_size
    one_pass = local * data_parallel
    if total != -1 and total % one_pass:
        yield Problem(
            ("training.global_batch_size", "training.local_batch_size", _REPLICATE, _SHARD),
            f"training.global_batch_size = {total} is not a multiple of training.local_batch_size = {local} x "
            f"{_ranks(data_parallel, 'data-parallel ')}. Use {math.ceil(total / one_pass) * one_pass}, "
            "or -1 for one local batch on each.",
        )


def _accumulation_problems(config: JobConfig, world_size: int) -> Iterator[Problem]:
    """More ranks can mend this one, so it is known only at the launch."""
    total = config.training.global_batch_size
    one_pass = config.training.local_batch_size * _data_parallel_degree(config, world_size)
    if config.optimizer.early_step_in_backward and total > one_pass:
        yield Problem(
            ("optimizer.early_step_in_backward", "training.global_batch_size"),
            f"optimizer.early_step_in_backward steps in every backward pass, and training.global_batch_size = {total} "
            f"takes {total // one_pass} of them on {_ranks(world_size)}. Turn it off, or use a batch of {one_pass}.",
        )


def _data_parallel_degree(config: JobConfig, world_size: int) -> int:
    degrees = _least_degrees(config.parallelism)
    return degrees[_REPLICATE] * degrees[_SHARD] * (world_size // ranks_needed(config))


def _least_degrees(parallelism: Parallelism) -> dict[str, int]:
    context, tensor = parallelism.context_parallel_degree, parallelism.tensor_parallel_degree
    shard = parallelism.data_parallel_shard_degree
    if shard == -1:
        # Experts have no ranks of their own: they are spread over the shard, context and tensor dimensions.
        experts = parallelism.expert_parallel_degree * parallelism.expert_tensor_parallel_degree
        shard = experts // math.gcd(experts, context * tensor)
    return {
        "parallelism.pipeline_parallel_degree": parallelism.pipeline_parallel_degree,
        _REPLICATE: max(parallelism.data_parallel_replicate_degree, 1),
        _SHARD: shard,
        "parallelism.context_parallel_degree": context,
        "parallelism.tensor_parallel_degree": tensor,
    }


def _ranks(count: int, kind: str = "") -> str:
    return f"{count} {kind}rank{'' if count == 1 else 's'}"
