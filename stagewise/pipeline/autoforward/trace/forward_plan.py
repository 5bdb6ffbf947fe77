"""What the stages of one model agree on at the split, and the message when they cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.checks.side_effects import Watch, find_watches
from stagewise.pipeline.autoforward.placeholder import ShapesNeeded, Unsplittable
from stagewise.pipeline.autoforward.slots import Entry, Slot
from stagewise.pipeline.autoforward.trace.boundaries import Boundary, Trace, find_boundaries
from stagewise.pipeline.autoforward.trace.example_inputs import Example, best_trace
from stagewise.pipeline.autoforward.trace.tracing import TracedForward
from stagewise.pipeline.units import unit_around

_HOW_TO_WRITE_ONE = """\
    def stage_forward(part, stage, *inputs):
        ...  # run the modules named in stage.modules, and return the tensors that the next stage takes

    parts = split_model(model, layout, pp_rank, forward=stage_forward)"""


@dataclass(frozen=True)
class ForwardPlan:
    stage_of_unit: Mapping[str, int]
    boundaries: Sequence[Boundary] = ()
    example: torch.Tensor | None = None
    """The input of the trace, on the meta device; ``None`` if the forward needs no shapes."""
    assumed: frozenset[str] = frozenset()
    constants: frozenset[str] = frozenset()
    """The units' attributes that the forward looks at, and that their own stages keep a watch on."""
    watches: Mapping[str, Watch] = field(default_factory=dict)
    sent_inputs: Mapping[str, set[Slot]] = field(default_factory=dict)
    """For each module, the arguments that a later stage has only if they are sent to it."""
    writes: Mapping[str, set[Entry]] = field(default_factory=dict)
    """For each module that shares state through a dict among its arguments, the entries that it sets."""

    def stage_of(self, name: str) -> int:
        """The stage of a unit, or of anything inside one."""
        return self.stage_of_unit[unit_around(name, self.stage_of_unit)]

    def confirm(self, name: str, inputs: Sequence[torch.Tensor], output: Any) -> None:
        """Check, on the stage that really runs a module, what the other stages assume about it."""
        if not isinstance(output, torch.Tensor):
            raise ShapesNeeded(f"{name!r} returns a {type(output).__name__}, where the other stages assume a tensor")
        if self.example is not None and output.shape != inputs[0].shape:
            raise Unsplittable(f"{name!r} changes the shape of its input, and cannot tell how without data")


def plan_forward(
    model: nn.Module, stage_of_unit: Mapping[str, int], count: int, example: Example | None
) -> ForwardPlan:
    """Find the boundaries between ``count`` stages of the model's forward, or raise a ``LayoutError``."""
    if count == 1:
        return ForwardPlan({})
    plan = ForwardPlan(stage_of_unit)
    try:
        if model._forward_pre_hooks or model._forward_hooks:
            raise Unsplittable("it has a hook, which every stage would run; register that on a part after the split")
        traced = best_trace(model, stage_of_unit, example)
        boundaries = find_boundaries(traced.trace, plan.stage_of, count)
    except Unsplittable as reason:
        raise refusal(f"The forward of {type(model).__name__} cannot be cut into these stages", reason) from reason
    return replace(
        plan,
        boundaries=boundaries,
        example=traced.example,
        assumed=traced.assumed,
        constants=frozenset(name for name, _ in traced.reads),
        watches=find_watches(model, stage_of_unit, _read_by_other_stages(traced, plan, last=count - 1)),
        sent_inputs=_sent_inputs(traced.trace),
        writes=_writes(traced.trace),
    )


def _read_by_other_stages(traced: TracedForward, plan: ForwardPlan, last: int) -> set[str]:
    """Later stages also run the code of earlier ones, so only the last has attributes to itself."""
    return {
        name for name, after in traced.reads if after is None or min(plan.stage_of(name), plan.stage_of(after)) < last
    }


def _sent_inputs(trace: Trace) -> dict[str, set[Slot]]:
    sent_inputs: dict[str, set[Slot]] = {}
    for time, name in trace.calls:
        sent_inputs.setdefault(name, set()).update(trace.events[time].inputs)
    return sent_inputs


def _writes(trace: Trace) -> dict[str, set[Entry]]:
    writes: dict[str, set[Entry]] = {}
    for time, name in trace.calls:
        if trace.events[time].writes:
            writes.setdefault(name, set()).update(trace.events[time].writes)
    return writes


def refusal(what: str, reason: Unsplittable) -> LayoutError:
    remedy = (
        "Show split_model a call, with example=tensor or example={'x': x, 'mask': mask}"
        if isinstance(reason, ShapesNeeded)
        else "Move the boundary with plan_stages(modules=...)"
    )
    return LayoutError(
        f"{what}: {reason}.\n{remedy}, use stagewise.Pipeline, whose stages can send each other any value, or pass "
        f"forward=callable(part, stage, *inputs):\n\n{_HOW_TO_WRITE_ONE}"
    )
