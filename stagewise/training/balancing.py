"""The default layout of a pipeline, and how its stages will share the time of a step."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from stagewise.pipeline.costs import NOMINAL_DEVICE_BYTES, Cost, Workload, total, unit_costs
from stagewise.pipeline.layout import Layout
from stagewise.pipeline.planning import plan_by_time
from stagewise.pipeline.units import find_units
from stagewise.training.schedules import Order, Schedule, needs_of


class TimeEstimate(NamedTuple):
    shares: list[float]
    """Each stage's share of all the work."""
    bubble: float
    """The share of a step that the ranks wait for each other, on average."""


def memory_of(device: torch.device) -> int:
    """Ranks on the CPU share their memory, so the layout does not decide whether they fit. They plan as for a GPU."""
    if device.type == "cpu":
        return NOMINAL_DEVICE_BYTES
    return torch.get_device_module(device).get_device_properties(device).total_memory


def default_layout(model: nn.Module, schedule: Schedule, microbatches: int, workload: Workload) -> Layout:
    """Of the layouts that fit the devices under this schedule, the one whose slowest stage is fastest."""
    microbatches = schedule.most_microbatches or microbatches
    waiting: Counter[int] = Counter()
    in_flight = [1] * schedule.stage_count
    for actions in schedule.order(schedule.stage_count, microbatches):
        for kind, stage, _ in actions:
            waiting[stage] += (kind == "F") - (kind in "BW")
            in_flight[stage] = max(in_flight[stage], waiting[stage])
    return plan_by_time(model, schedule.pp_degree, in_flight, schedule.placement, workload)


def estimate_time(model: nn.Module, layout: Layout, order: Order, workload: Workload) -> TimeEstimate:
    """It leaves out communication and the optimizer."""
    stage_of = {}
    for unit in find_units(model):  # A layout may name what lies inside a unit.
        inside = (stage for stage in layout.stages if any(name.startswith(f"{unit.name}.") for name in stage.modules))
        stage_of[unit] = layout.owner(unit.name) or next(inside, layout.stages[0])
    units = sorted(stage_of, key=lambda unit: stage_of[unit].index)
    costs = unit_costs(model, units, workload)
    stages = [total([costs[unit.name] for unit in units if stage_of[unit] is stage]) for stage in layout.stages]
    work = max(1, sum(stage.time for stage in stages))
    microbatches = 1 + max(action.microbatch for action in order[0])
    busy = microbatches * work / (len(order) * max(1, _duration(order, stages)))
    return TimeEstimate([stage.time / work for stage in stages], max(0.0, 1 - busy))


def _duration(order: Order, stages: Sequence[Cost]) -> int:
    """Each rank begins an action once it is free and the action's input is there."""
    ended: dict[tuple[str, int, int], int] = {}
    clocks, waiting = [0] * len(order), [list(reversed(actions)) for actions in order]
    while any(waiting):
        for rank, actions in enumerate(waiting):
            while actions and (needed := needs_of(actions[-1], len(stages))) <= ended.keys():
                kind, stage, microbatch = actions.pop()
                times = {"F": stages[stage].forward, "I": stages[stage].to_inputs, "W": stages[stage].to_weights}
                halves = "IW" if kind == "B" else kind
                clocks[rank] = max([clocks[rank], *map(ended.__getitem__, needed)]) + sum(
                    map(times.__getitem__, halves)
                )
                ended.update({(half, stage, microbatch): clocks[rank] for half in halves})
    return max(clocks)
