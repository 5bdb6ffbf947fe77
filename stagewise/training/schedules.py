"""The orders of actions of torch's pipeline schedules, for any number of microbatches."""

import csv
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from torch import nn
from torch.distributed.pipelining import schedules as upstream

from stagewise._torch import parse_action
from stagewise.errors import ConfigError, LayoutError
from stagewise.names import suggest
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.planning import Placement

_ONE_STAGE_A_RANK = ("1F1B", "GPipe")
_LOOPED = ("Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble")
_V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
_NAMES = (*_ONE_STAGE_A_RANK, *_LOOPED, *_V_SHAPED)
_COMPUTING = ("F", "B", "I", "W")


class Action(NamedTuple):
    """One pass of one microbatch through one stage."""

    kind: Literal["F", "B", "I", "W"]
    """A forward; a whole backward; or its two halves, for the inputs and for the weights."""
    stage: int
    microbatch: int


Order = Sequence[Sequence[Action]]
"""For each pipeline rank, its actions."""


class Schedule:
    """One of torch's schedules by its name, in any letter case, or a CSV file of actions in torch's format."""

    def __init__(self, name: str | os.PathLike[str], pp_degree: int) -> None:
        self.pp_degree, self._written = pp_degree, None
        known = {each.lower(): each for each in _NAMES}
        if str(name).lower() in known:
            self.name = known[str(name).lower()]
        elif isinstance(name, str | os.PathLike) and os.path.isfile(name):
            self.name, self._written = str(name), _read(name)
        else:
            raise ConfigError(
                f"There is no schedule {name!r}.{suggest(str(name), _NAMES)} Choose from {', '.join(_NAMES)}, "
                "or give a CSV file of actions."
            )
        self.placement: Placement = "v" if self.name in _V_SHAPED else "loop"
        self.stage_count = pp_degree if self.name in _ONE_STAGE_A_RANK else 2 * pp_degree
        """Unless a layout has more."""
        self.most_microbatches: int | None = None
        if self._written is not None:
            self.most_microbatches = 1 + max(action.microbatch for action in self._written[0])
            self.stage_count = len({action.stage for actions in self._written for action in actions})
            ends_on_first_rank = any(action.stage == self.stage_count - 1 for action in self._written[0])
            self.placement = "v" if pp_degree > 1 and ends_on_first_rank else "loop"

    def check(self, layout: Layout) -> None:
        count = len(layout.stages) if self.name in _LOOPED else self.stage_count
        order = self.order(max(1, count // self.pp_degree) * self.pp_degree, 1)
        wanted = {action.stage: rank for rank, actions in enumerate(order) for action in actions}
        if wanted != {stage.index: stage.rank for stage in layout.stages}:
            raise LayoutError(
                f"The layout has its stages on ranks {[stage.rank for stage in layout.stages]}, and the schedule "
                f"{self.name} runs them on {[wanted[stage] for stage in sorted(wanted)]}. Leave layout out, or choose "
                "a schedule to fit: 1F1B for one stage a rank, Interleaved1F1B for more, ZBVZeroBubble for a V."
            )

    def order(self, stage_count: int, microbatches: int) -> Order:
        """An order for more microbatches stays valid without those that are not there."""
        order = self._written or _upstream_order(self.name, self.pp_degree, stage_count, max(1, microbatches))
        if (most := self.most_microbatches or microbatches) < microbatches:
            raise ConfigError(f"{self.name} has actions for {most} microbatches, and the batch has {microbatches}.")
        return [[action for action in actions if action.microbatch < microbatches] for actions in order]


@lru_cache(maxsize=32)
def _upstream_order(name: str, pp_degree: int, stage_count: int, microbatches: int) -> Order:
    """Each schedule has its demands: as many microbatches as stages, or a number that divides into rounds."""
    if microbatches < stage_count and name in ("1F1B", "DualPipeV"):
        microbatches = stage_count
    while "Interleaved" in name and microbatches % max(1, microbatches // pp_degree):
        microbatches += 1
    stages: list[Any] = []
    for index in range(stage_count // pp_degree):
        facts = {"num_stages": stage_count, "group_size": pp_degree, "group_rank": 0, "stage_index": index}
        stages.append(SimpleNamespace(**facts, submod=nn.Identity()))
    schedule = upstream.get_schedule_class(name)(stages[0] if name in _ONE_STAGE_A_RANK else stages, microbatches)
    order = [_actions(schedule.pipeline_order[rank]) for rank in range(pp_degree)]
    # torch runs 1F1B without this table, in which it numbers the last stage's forwards from 1.
    return [_renumbered(actions) for actions in order] if name == "1F1B" else order


def _read(path: str | os.PathLike[str]) -> Order:
    with open(path, newline="", encoding="utf-8-sig") as file:
        try:
            order = [_actions(map(parse_action, row)) for row in csv.reader(file) if any(row)]
        except RuntimeError as error:
            raise ConfigError(f"{path} is no schedule in torch's CSV format: {error}") from None
    _check_runs_through(order, str(path))
    return order


def _check_runs_through(order: Order, name: str) -> None:
    """Each action must come once, after those that it needs, or the ranks would wait for each other."""
    every = [action for actions in order for action in actions]
    stages = 1 + max((action.stage for action in every), default=0)
    microbatches = 1 + max((action.microbatch for action in every), default=0)
    done: set[tuple[str, int, int]] = set()
    waiting = [list(reversed(actions)) for actions in order]
    while ready := [actions.pop() for actions in waiting if actions and needs_of(actions[-1], stages) <= done]:
        for kind, stage, microbatch in ready:
            done.update((half, stage, microbatch) for half in ("IW" if kind == "B" else kind))
    halves = sum(2 if action.kind == "B" else 1 for action in every)
    if not halves == len(done) == 3 * stages * microbatches:
        raise ConfigError(
            f"{name} does not run each microbatch forward and backward through each stage, once and in an order that "
            "can be followed. It needs one row for each rank, with actions such as 0F0 and 0B0."
        )


def needs_of(action: Action, stages: int) -> set[tuple[str, int, int]]:
    """The action that must come before, if any. A whole backward counts as both its halves."""
    kind, stage, microbatch = action
    if kind == "F":
        return {("F", stage - 1, microbatch)} if stage else set()
    if kind == "W":
        return {("I", stage, microbatch)}
    return {("I", stage + 1, microbatch) if stage + 1 < stages else ("F", stage, microbatch)}


def _actions(entries: Iterable[Any]) -> list[Action]:
    actions = []
    for entry in filter(None, entries):
        for each in entry.sub_actions or [entry]:
            if each.computation_type.value in _COMPUTING:
                actions.append(Action(each.computation_type.value, each.stage_index, each.microbatch_index))
    return actions


def _renumbered(actions: list[Action]) -> list[Action]:
    seen: Counter[str] = Counter()
    renumbered = []
    for action in actions:
        renumbered.append(action._replace(microbatch=seen[action.kind]))
        seen[action.kind] += 1
    return renumbered
