"""How a job runs on fewer nodes than its config asks for, with the same global batch."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stagewise import open_checkpoint
from stagewise.errors import ConfigError, LayoutError, StagewiseError
from torchtitan.stagewise.config import JobConfig, check_world_size, data_parallel_degrees, load_config, run_folder
from torchtitan.stagewise.launch import console
from torchtitan.stagewise.launch.preflight import check_layout
from torchtitan.stagewise.launch.rounds import Plan

_NO_CHOSEN_STAGES: dict[str, Any] = {
    "parallelism.pipeline_parallel_split_points": [],
    "parallelism.module_fqns_per_model_part": None,
    "parallelism.pipeline_parallel_layers_per_stage": None,
}
_CSV = "parallelism.pipeline_parallel_schedule_csv"


class _Degrees(NamedTuple):
    stages: int
    replicate: int
    shard: int

    @property
    def replicas(self) -> int:
        return self.replicate * self.shard

    def __str__(self) -> str:
        return f"PP={self.stages}" + f" x DP={self.replicas}" * (self.replicas > 1)


class Planner:
    """The configured layout is the config's on ``full_nodes``, the most nodes of the range that it can run on.

    The global batch is the config's, or else the one that the run was saved with, or else that of the configured
    layout. So it does not depend on which nodes happen to be there at the start.
    """

    def __init__(self, argv: Sequence[str], job: JobConfig, min_nodes: int, max_nodes: int, local_ranks: int) -> None:
        self._argv, self._job, self._min_nodes, self._local_ranks = argv, job, min_nodes, local_ranks
        self._is_fixed = min_nodes == max_nodes
        self.full_nodes = max_nodes
        for nodes in range(max_nodes, min_nodes - 1, -1):
            with contextlib.suppress(ConfigError):
                check_world_size(job, nodes * local_ranks)
                self.full_nodes = nodes
                break
        self._full_ranks = self.full_nodes * local_ranks
        self._tried: dict[tuple[int, int], tuple[_Degrees, dict[str, Any]] | str] = {}

    def plan(self, ranks_of_nodes: Sequence[int]) -> Plan:
        """Use as many of the first nodes as can be: with the configured stages if possible, and else with others."""
        if self._is_fixed:
            return Plan(self.full_nodes)
        counts = range(min(len(ranks_of_nodes), self.full_nodes), self._min_nodes - 1, -1)
        configured = self._full.stages
        options = [(nodes, configured) for nodes in counts]
        for nodes in counts:
            others = [stages for stages in range(sum(ranks_of_nodes[:nodes]), 0, -1) if stages != configured]
            options += [(nodes, stages) for stages in sorted(others, key=lambda stages: abs(stages - configured))]
        reasons = []
        for nodes, stages in options:
            ranks = sum(ranks_of_nodes[:nodes])
            if ranks % (stages * self._ranks_of_a_replica_stage):
                continue
            if (ranks, stages) not in self._tried:
                self._tried[ranks, stages] = self._try(ranks, stages)
            outcome = self._tried[ranks, stages]
            if not isinstance(outcome, str):
                return Plan(nodes, self._describe(nodes, *outcome), outcome[1], self._batch)
            reasons.append(f"\n  {outcome}")
        listing = "".join(reasons[:6]) or " Their ranks are no multiple of the tensor- and context-parallel degrees."
        raise StagewiseError(
            f"the job cannot run on the {len(ranks_of_nodes)} nodes that are left, in place of {self._full} on "
            f"{self.full_nodes}.{listing}\nIts checkpoints and snapshots are kept. Launch it again with more nodes."
        )

    @property
    def _ranks_of_a_replica_stage(self) -> int:
        return self._job.parallelism.tensor_parallel_degree * self._job.parallelism.context_parallel_degree

    @functools.cached_property
    def _full(self) -> _Degrees:
        stages = self._job.parallelism.pipeline_parallel_degree
        return _Degrees(stages, *data_parallel_degrees(self._job, self._full_ranks))

    @functools.cached_property
    def _batch(self) -> int:
        training = self._job.training
        if training.global_batch_size != -1:
            return training.global_batch_size
        saved = None
        if self._job.checkpoint.enable:  # The ranks report a damaged step, and check the batch of the one they resume.
            with contextlib.suppress(StagewiseError), open_checkpoint(run_folder(self._job)) as newest:
                saved = newest.details.get("global_batch_size") if newest.step else None
        return saved or training.local_batch_size * self._full.replicas

    def _try(self, ranks: int, stages: int) -> tuple[_Degrees, dict[str, Any]] | str:
        """The degrees and the changes to the config, or why the job cannot run so."""
        replicas, full = ranks // (stages * self._ranks_of_a_replica_stage), self._full
        shard = full.shard if full.replicate > 1 and replicas % full.shard == 0 else replicas
        degrees = _Degrees(stages, replicas // shard, shard)
        if degrees == full and self._batch % (self._job.training.local_batch_size * replicas) == 0:
            return degrees, {}
        reason = f"the global batch of {self._batch} is no multiple of {replicas}."
        for changes in self._changes_for(degrees):
            try:
                with console.quietly():
                    config = load_config(self._argv, changes | {"training.global_batch_size": self._batch})
            except ConfigError as error:  # Smaller microbatches may suit the schedule.
                reason = str(error)
                continue
            try:
                shortfall = check_layout(config, ranks, self._local_ranks, estimate_memory=True)
            except (ConfigError, LayoutError) as error:
                return f"{degrees}: {error}"
            return f"{degrees}: {shortfall}." if shortfall else (degrees, changes)
        return f"{degrees}: {reason}"

    def _changes_for(self, degrees: _Degrees) -> Iterator[dict[str, Any]]:
        """With the largest passes and microbatches first, and none larger than the config's."""
        job, settings = self._job, self._job.parallelism
        changes: dict[str, Any] = {
            "parallelism.pipeline_parallel_degree": degrees.stages,
            "parallelism.data_parallel_replicate_degree": degrees.replicate,
            "parallelism.data_parallel_shard_degree": degrees.shard,
        }
        if degrees.stages != self._full.stages:
            changes |= _NO_CHOSEN_STAGES
            if settings.pipeline_parallel_schedule_csv:  # Its actions are for the configured stages.
                changes |= {_CSV: "", "parallelism.pipeline_parallel_schedule": "1F1B"}
        largest = job.training.local_batch_size
        largest_microbatch = settings.pipeline_parallel_microbatch_size if self._full.stages > 1 else largest
        if degrees.stages == 1:  # A pass is then not cut.
            largest = largest_microbatch
        for local, microbatch in itertools.product(range(largest, 0, -1), range(largest_microbatch, 0, -1)):
            if self._batch % (local * degrees.replicas) == 0 and local % microbatch == 0:
                sizes = {
                    "training.local_batch_size": local,
                    "parallelism.pipeline_parallel_microbatch_size": microbatch,
                }
                yield changes | sizes | self._validation_for(degrees, local, local // microbatch)

    def _validation_for(self, degrees: _Degrees, local: int, microbatches: int) -> dict[str, Any]:
        """As many samples as the config validates on, so that the losses can be compared."""
        validation = self._job.validation
        if not validation.enable:
            return {}
        samples, size = (
            validation.steps * validation.local_batch_size * self._full.replicas,
            validation.local_batch_size,
        )
        if degrees.stages == 1 or size % microbatches or samples % (size * degrees.replicas):
            size = local
        steps = -1 if validation.steps == -1 else max(1, round(samples / (size * degrees.replicas)))
        return {"validation.local_batch_size": size, "validation.steps": steps}

    def _describe(self, nodes: int, degrees: _Degrees, changes: dict[str, Any]) -> str:
        if not changes:
            return f"Running on {nodes} nodes as configured, {degrees}."
        local = changes["training.local_batch_size"]
        return (
            f"Running on {nodes} of {self.full_nodes} nodes as {degrees}, in place of {self._full}. The global batch "
            f"stays {self._batch}: {self._batch // (local * degrees.replicas)} x {local} samples on each replica."
        )
