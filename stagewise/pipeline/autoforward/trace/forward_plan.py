"""What the stages of one model agree on at the split, and the message when they cannot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.checks.side_effects import Watch, find_watches
from stagewise.pipeline.autoforward.placeholder import ShapesNeeded, Unstageable
from stagewise.pipeline.autoforward.trace.boundaries import Cut, Slot, Trace, find_cuts
from stagewise.pipeline.autoforward.trace.example_inputs import Example, probe
from stagewise.pipeline.autoforward.trace.tracing import Rehearsal
from stagewise.pipeline.units import unit_around

_HOW_TO_WRITE_ONE = """\
    def stage_forward(part, stage, *inputs):
        ...  # run the modules named in stage.modules, and return the tensors that the next stage takes

    parts = split_model(model, layout, pp_rank, forward=stage_forward)"""


@dataclass(frozen=True)
class Script:
    stage_of_unit: Mapping[str, int]
    cuts: Sequence[Cut] = ()
    example: torch.Tensor | None = None
    """The input of the rehearsal, on the meta device; ``None`` if the forward needs no shapes."""
    assumed: frozenset[str] = frozenset()
    constants: frozenset[str] = frozenset()
    """The units' attributes that the forward looks at, and that their own stages keep a watch on."""
    watches: Mapping[str, Watch] = field(default_factory=dict)
    flowing: Mapping[str, set[Slot]] = field(default_factory=dict)
    """For each module, the arguments that a later stage has only if they are sent to it."""

    def stage_of(self, name: str) -> int:
        """The stage of a unit, or of anything inside one."""
        return self.stage_of_unit[unit_around(name, self.stage_of_unit)]

    def confirm(self, name: str, inputs: Sequence[torch.Tensor], output: Any) -> None:
        """Check, on the stage that really runs a module, what the other stages assume about it."""
        if not isinstance(output, torch.Tensor):
            raise ShapesNeeded(f"{name!r} returns a {type(output).__name__}, where the other stages assume a tensor")
        if self.example is not None and output.shape != inputs[0].shape:
            raise Unstageable(f"{name!r} changes the shape of its input, and cannot tell how without data")


def write_script(model: nn.Module, stage_of_unit: Mapping[str, int], count: int, example: Example | None) -> Script:
    """Find the cuts between ``count`` stages of the model's forward, or raise a ``LayoutError``."""
    if count == 1:
        return Script({})
    script = Script(stage_of_unit)
    try:
        if model._forward_pre_hooks or model._forward_hooks:
            raise Unstageable("it has a hook, which every stage would run; register that on a part after the split")
        rehearsal = probe(model, stage_of_unit, example)
        cuts = find_cuts(rehearsal.trace, script.stage_of, count)
    except Unstageable as reason:
        raise refusal(f"The forward of {type(model).__name__} cannot be cut into these stages", reason) from reason
    return replace(
        script,
        cuts=cuts,
        example=rehearsal.example,
        assumed=rehearsal.assumed,
        constants=frozenset(name for name, _ in rehearsal.reads),
        watches=find_watches(model, stage_of_unit, _read_by_other_stages(rehearsal, script, last=count - 1)),
        flowing=_flowing(rehearsal.trace),
    )


def _read_by_other_stages(rehearsal: Rehearsal, script: Script, last: int) -> set[str]:
    """Later stages replay the code of earlier ones, so only the last has attributes to itself."""
    return {
        name
        for name, after in rehearsal.reads
        if after is None or min(script.stage_of(name), script.stage_of(after)) < last
    }


def _flowing(trace: Trace) -> dict[str, set[Slot]]:
    flowing: dict[str, set[Slot]] = {}
    for time, name in trace.calls:
        flowing.setdefault(name, set()).update(trace.events[time].inputs)
    return flowing


def refusal(what: str, reason: Unstageable) -> LayoutError:
    remedy = (
        "Show split_model a call, with example=tensor or example={'x': x, 'mask': mask}"
        if isinstance(reason, ShapesNeeded)
        else "Move the boundary with plan_stages(modules=...)"
    )
    return LayoutError(
        f"{what}: {reason}.\n{remedy}, or pass forward=callable(part, stage, *inputs):\n\n{_HOW_TO_WRITE_ONE}"
    )
