"""A run's live model and optimizer: capturing a step of them for either tier, and loading one into them."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, SupportsFloat

import torch

from stagewise.checkpoint.collectives import Collectives
from stagewise.checkpoint.format.folder_names import step_name
from stagewise.checkpoint.format.index import Contents, Role
from stagewise.checkpoint.load.exclusion import Exclusion
from stagewise.checkpoint.load.loader import LoadReport, load
from stagewise.checkpoint.run.retention import is_count
from stagewise.checkpoint.run.step_folders import kinds_of_state
from stagewise.checkpoint.run.step_order import SavedStep
from stagewise.checkpoint.save.saver import empty_contents, record_model
from stagewise.checkpoint.save.transformers_record import trained_beside_adapter
from stagewise.checkpoint.state.items import Item, Models, as_parts, collect
from stagewise.checkpoint.state.optimizers import Optimizers, as_optimizers
from stagewise.checkpoint.state.shards import LocalShard, local_shards
from stagewise.checkpoint.storage import Store
from stagewise.errors import ConfigError
from stagewise.pipeline.layout import Layout

logger = logging.getLogger("stagewise")


class Captured(NamedTuple):
    """One step's live state, not yet audited or copied."""

    saved_as: SavedStep
    held: list[LocalShard]
    contents: Contents
    """What the step records besides its entries. Only the coordinator's is complete."""
    started: float

    @property
    def step(self) -> int:
        return self.saved_as.step


@dataclass(frozen=True)
class LiveState:
    """What a ``Checkpointer`` was given to save."""

    collectives: Collectives
    model: Models
    optimizer: Optimizers
    layout: Layout | None
    degrees: Mapping[str, int] | None

    def items(self, extra: Mapping[str, Any] | None = None, per_rank: Mapping[str, Any] | None = None) -> list[Item]:
        return collect(self.model, self.optimizer, extra, per_rank, self.collectives.rank)

    def load(self, source: Store, exclude: Collection[str], require_optimizer: bool) -> LoadReport:
        """It is collective. A stage with nothing to train may have no optimizer, and must raise with the others."""
        report = load(
            source,
            model=self.model,
            optimizer=self.optimizer,
            layout=self.layout,
            exclude=exclude,
            require_optimizer=False,
            process_group=self.collectives.group,
        )
        wants_optimizer = bool(as_optimizers(self.optimizer)) and Role.OPTIMIZER not in Exclusion(exclude).roles
        if not report.has_optimizer and self.collectives.max(wants_optimizer):
            if require_optimizer and source.name != step_name(0):
                raise ConfigError(
                    f"{report.path} holds weights only, so the optimizer would start afresh in the middle of the run. "
                    "Go back to a whole step with resume(step=...), or accept that with require_optimizer=False."
                )
            logger.warning("%s holds weights only, so the optimizer starts afresh.", report.path)
        return report

    def capture(
        self,
        step: int,
        items: Callable[[], list[Item]],
        details: Mapping[str, Any] | None,
        metrics: Mapping[str, SupportsFloat] | None,
    ) -> Captured:
        """It is collective."""
        collectives, started = self.collectives, time.monotonic()
        with collectives.all_or_none("checking the arguments"):
            arguments = _checked_arguments(step, metrics)
            contents = empty_contents(self.layout, self.degrees, {"step": step, **(details or {})})
        with collectives.all_or_none("collecting the state"):
            held, parts = local_shards(items()), as_parts(self.model)
            trained = trained_beside_adapter(parts)
        kinds = kinds_of_state((info.name, info.kind.role) for info, _, _ in held)
        given = collectives.gather((arguments, kinds, trained))
        holds: frozenset[str] = frozenset()
        with collectives.coordinator_decides("checking the arguments"):
            if collectives.is_coordinator:
                all_arguments, all_kinds, all_trained = zip(*given, strict=True)
                contents.metrics, holds = _merged_metrics(all_arguments), holds.union(*all_kinds)
                record_model(contents, parts, all_trained)
        return Captured(SavedStep(step, collectives.broadcast(holds)), held, contents, started)


class StepArguments(NamedTuple):
    step: int
    metrics: dict[str, float]


def _checked_arguments(step: Any, metrics: Mapping[str, SupportsFloat] | None) -> StepArguments:
    """One rank's arguments, as plain data."""
    if not is_count(step):
        raise ConfigError(f"the step is {step!r}. All ranks must save the same step, a whole number from 0 up.")
    if metrics is not None and not isinstance(metrics, Mapping):
        raise ConfigError(f"metrics is a {type(metrics).__name__}. Give a dict, such as {{'val_loss': 2.31}}.")
    numbers = {}
    for name, value in (metrics or {}).items():
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(name, str) or not isinstance(value, SupportsFloat) or getattr(value, "ndim", 0) > 0:
            raise ConfigError(f"the metric {name!r} is not one number under a string. Pass other values as extra.")
        numbers[name] = float(value)
    return StepArguments(step, numbers)


def _merged_metrics(ranks: Sequence[StepArguments]) -> dict[str, float]:
    """Only some ranks may know a metric, as the last stage does the loss. Those that do must agree."""
    if len(steps := dict.fromkeys(given.step for given in ranks)) > 1:
        raise ConfigError(f"all ranks must save the same step; they gave {', '.join(map(str, steps))}.")
    merged: dict[str, float] = {}
    for rank, given in enumerate(ranks):
        for name, value in given.metrics.items():
            first = merged.setdefault(name, value)
            if first != value and not (math.isnan(first) and math.isnan(value)):
                raise ConfigError(
                    f"the metric {name!r} is {value} on rank {rank} and {first} on a lower rank. "
                    "Reduce it over the ranks first, or give it on one rank only."
                )
    return merged
