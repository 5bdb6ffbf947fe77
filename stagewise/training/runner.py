"""Forwards through the stages: the microbatches of a call under its schedule, or one batch for its output."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from stagewise.pipeline.layout import Layout
from stagewise.training.busy_time import WHOLE_STEP, BusyTime
from stagewise.training.links import Links, Message
from stagewise.training.microbatches import Batch
from stagewise.training.randomness import Draws
from stagewise.training.ranks import Ranks
from stagewise.training.replicas import Replicas
from stagewise.training.schedules import Schedule
from stagewise.training.stages import Stages
from stagewise.training.step import Forward, Step


class Runner:
    """Holds what training, the proof and generation all run on."""

    def __init__(
        self, ranks: Ranks, links: Links, layout: Layout, schedule: Schedule, stages: Stages, replicas: Replicas
    ) -> None:
        self.ranks, self.links, self.layout, self.stages, self.replicas = ranks, links, layout, stages, replicas
        self.last_stage = layout.stages[-1]
        self.busy = BusyTime(ranks.device)
        self._schedule = schedule

    def run(self, forward: Forward, microbatches: int, with_backward: bool, within_replica: bool = False) -> None:
        step = Step(self.ranks, self.links, self.layout, forward, self.replicas.is_in_lockstep, self.busy)
        with self.busy.of(WHOLE_STEP):
            step.run(self._schedule.order(len(self.layout.stages), microbatches), with_backward, within_replica)

    def output(self, batch: Batch | None, draws: Draws) -> Any:
        """The model's output for one batch, on the last stage. A replica with no batch only keeps in step."""
        return self._one_pass(batch and (lambda stage: self.stages.keywords(self.stages.on_device(batch))), draws)

    def decode(self, keywords: Callable[[int], Batch], draws: Draws, function: Any = None) -> Any:
        """As ``output``, in this replica alone, with keywords that hold each stage's own key-value cache."""
        return self._one_pass(keywords, draws, function, within_replica=True)

    @contextlib.contextmanager
    def computing(self, draws: Draws, stage: int, microbatch: int) -> Iterator[None]:
        """Stages that replay each other go on along one stream of random numbers, as the unsplit model does."""
        with draws.seeded(self.ranks.dp_rank, microbatch, 0 if self.stages.replays else stage), self.stages.autocast():
            yield

    def _one_pass(self, keywords: Any, draws: Draws, function: Any = None, within_replica: bool = False) -> Any:
        outputs = []

        def forward(stage: int, number: int, received: Message) -> Message:
            given = keywords(stage)
            caches = [entry for entry in given.values() if within_replica and hasattr(entry, "get_seq_length")]
            with self.computing(draws, stage, number):
                output = self.stages.call(stage, given, received, closed=caches, function=function)
            if stage < self.last_stage.index:
                return output
            outputs.append(output)
            return Message()

        self.run(forward, 1 if keywords else 0, False, within_replica)
        return outputs[0] if outputs else None
