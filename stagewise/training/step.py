"""Running one rank's actions of a schedule."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from stagewise.errors import LostRankError
from stagewise.pipeline.layout import Layout
from stagewise.training.backward import backward, backward_to_inputs
from stagewise.training.busy_time import BusyTime
from stagewise.training.links import Links, Message
from stagewise.training.ranks import Ranks
from stagewise.training.schedules import Action, Order

Forward = Callable[[int, int, Message], Message]
"""Given a stage, a microbatch and what the stage before sent. The last stage returns the loss to differentiate."""

_FAILURE = Message(is_failure=True)
_SECONDS_TO_AGREE = 10


class Step:
    """A stage that fails goes on through its actions and sends only that it failed, so no rank waits in vain.

    Args:
        is_in_lockstep: Whether the parts have collectives of their own. A rank that failed leaves its peers waiting
            in one, so it gives the others only a short time to agree on its error, and then cuts them off.
    """

    def __init__(
        self, ranks: Ranks, links: Links, layout: Layout, forward: Forward, is_in_lockstep: bool, busy: BusyTime
    ) -> None:
        self._ranks, self._links, self._forward, self._busy = ranks, links, forward, busy
        self._rank_of = [stage.rank for stage in layout.stages]
        self._timer = threading.Timer(_SECONDS_TO_AGREE, ranks.disconnect) if is_in_lockstep else None
        self._error: Exception | None = None
        self._has_failed = self._keeps_graphs = False
        self._graphs: dict[tuple[int, int], tuple[Sequence[Any], Sequence[Any]]] = {}
        self._second_halves: dict[tuple[int, int], Callable[[], object]] = {}

    def run(self, order: Order, with_backward: bool, within_replica: bool) -> None:
        """If a stage fails, raise on every rank of the job, or ``within_replica`` on those of this pipeline."""
        ranks = self._ranks.pipeline if within_replica else self._ranks.world
        self._keeps_graphs = with_backward
        actions = [action for action in order[self._ranks.pp_rank] if with_backward or action.kind == "F"]
        senders = Counter(self._rank_of[stage] for stage in map(self._source, actions) if stage is not None)
        del senders[self._ranks.pp_rank]
        try:
            with self._links.receiving(senders):
                for action in actions:
                    self._take(action)
            with ranks.all_or_none("a pipeline's step") if ranks else contextlib.nullcontext():
                if self._error is not None:
                    raise self._error
        except LostRankError:
            self._ranks.disconnect()
            if self._error is None:
                raise
            raise self._error from None
        finally:
            if self._timer is not None:
                self._timer.cancel()
            self._error, self._graphs, self._second_halves = None, {}, {}

    def _take(self, action: Action) -> None:
        kind, stage, microbatch = action
        direction = 1 if kind == "F" else -1
        received = Message()
        if (source := self._source(action)) is not None:
            received = self._links.receive(self._rank_of[source], (direction, stage, microbatch))
        self._has_failed |= received.is_failure
        sent = _FAILURE
        try:
            if not self._has_failed:
                name = f"stage {stage} {_WORDS[kind]} microbatch {microbatch}"
                with torch.profiler.record_function(name), self._busy.of(stage):
                    sent = self._compute(action, received)
        except Exception as error:
            error.add_note(f"In the {_WORDS[kind]} of microbatch {microbatch} on stage {stage}.")
            self._error, self._has_failed = error, True
            if self._timer is not None:
                self._timer.start()
        if kind != "W" and stage + direction in range(len(self._rank_of)):
            self._links.send(self._rank_of[stage + direction], (direction, stage + direction, microbatch), sent)

    def _compute(self, action: Action, received: Message) -> Message:
        kind, stage, microbatch = action
        if kind == "F":
            sent = self._forward(stage, microbatch, received)
            if self._keeps_graphs:
                self._graphs[stage, microbatch] = received.tensors, sent.tensors
            return sent
        with torch.autocast(self._ranks.device.type, enabled=False):
            if kind == "W":
                self._second_halves.pop((stage, microbatch), lambda: None)()
                return Message()
            inputs, outputs = self._graphs.pop((stage, microbatch))
            pairs: list[tuple[torch.Tensor, torch.Tensor | None]]
            if self._source(action) is None:
                pairs = [(loss, None) for loss in outputs]
            else:
                pairs = [pair for pair in zip(outputs, received.tensors, strict=True) if pair[1] is not None]
            if not pairs:
                return Message(tensors=[None] * len(inputs))
            outputs, gradients = [output for output, _ in pairs], [gradient for _, gradient in pairs]
            if kind == "B":
                return Message(tensors=backward(outputs, gradients, inputs))
            gradients, self._second_halves[stage, microbatch] = backward_to_inputs(outputs, gradients, inputs)
            return Message(tensors=gradients)

    def _source(self, action: Action) -> int | None:
        """The stage whose message the action needs."""
        source = action.stage + (-1 if action.kind == "F" else 1)
        return source if action.kind != "W" and source in range(len(self._rank_of)) else None


_WORDS = {"F": "forward", "B": "backward", "I": "backward to inputs", "W": "backward to weights"}
