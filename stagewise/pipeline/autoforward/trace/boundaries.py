"""Where a forward can be cut into stages: a decision on a trace of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Literal

import torch

from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.slots import Entry, Slot

Side = Literal["inputs", "outputs"]


@dataclass(frozen=True)
class Value:
    """A tensor that only some stage has."""

    origin: str
    born: int
    """The index of the event that made it; -1 for the model's input."""
    meta: torch.Tensor | None = None
    """A meta tensor of its shape and dtype, if those are known."""
    weight: str | None = None
    """Its name, if a unit holds it."""
    is_random: bool = False


@dataclass(frozen=True)
class Event:
    """One step of a forward. Values are given by their index in the trace."""

    uses: tuple[int, ...]
    module: str | None = None
    """The module's name, if this is a call of a unit or of something inside one."""
    inputs: Mapping[Slot, int] = field(default_factory=dict)
    outputs: Mapping[Slot, int] = field(default_factory=dict)
    variables: Mapping[Slot, int] = field(default_factory=dict)
    """What the caller holds in local variables."""
    writes: frozenset[Entry] = frozenset()
    """The entries of dicts among its arguments that the module sets."""
    escape: str | None = None
    """What is done here, if it needs the values themselves."""
    in_autograd_function: bool = False
    """Inside an ``autograd.Function``, from which no gradient would find its way to another stage."""


@dataclass(frozen=True)
class Trace:
    values: Sequence[Value]
    events: Sequence[Event]

    @cached_property
    def calls(self) -> list[tuple[int, str]]:
        return [(time, event.module) for time, event in enumerate(self.events) if event.module is not None]

    @cached_property
    def last_use(self) -> dict[int, int]:
        return {value: time for time, event in enumerate(self.events) for value in event.uses}

    @cached_property
    def weight_uses(self) -> list[tuple[int, str]]:
        uses = ((time, self.values[value].weight) for time, event in enumerate(self.events) for value in event.uses)
        return [(time, weight) for time, weight in uses if weight is not None]


@dataclass(frozen=True)
class Boundary:
    """A boundary: it lies just before or just after one call, and some of that call's tensors cross it."""

    module: str
    occurrence: int
    """How often that module has been called before."""
    side: Side
    slots: tuple[Slot, ...]
    metas: tuple[torch.Tensor | None, ...]
    producers: frozenset[str]
    """The modules that return the tensors which cross."""


def find_boundaries(trace: Trace, stage_of: Callable[[str], int], count: int) -> list[Boundary]:
    """Return the ``count - 1`` boundaries, or raise ``Unsplittable`` with the reason why there is none."""
    stages = [stage_of(name) for _, name in trace.calls]
    if idle := sorted(set(range(count)) - set(stages)):
        raise Unsplittable(f"it calls no module of stage {idle[0]}")
    boundaries = []
    for ((before, earlier), stage), ((after, later), following) in pairwise(zip(trace.calls, stages, strict=True)):
        if following < stage:
            raise Unsplittable(f"it calls {later!r} of stage {following} after {earlier!r} of stage {stage}")
        if following > stage:
            boundaries.append((before, after, stage))
    return [_boundary_between(trace, before, after, stage, stage_of) for before, after, stage in boundaries]


def _boundary_between(trace: Trace, before: int, after: int, stage: int, stage_of: Callable[[str], int]) -> Boundary:
    """The code between two stages' calls runs on the earlier stage if it can, and otherwise on the later."""
    call = trace.events[after]
    attempts: list[tuple[int, Side, Mapping[Slot, int]]] = [
        (after, "inputs", call.inputs),
        (before, "outputs", trace.events[before].outputs),
        (after, "inputs", {**call.inputs, **_sliced_for(trace, call)}),
        (after, "inputs", {**call.inputs, **_sliced_for(trace, call), **_running_sums(trace, call)}),
    ]
    reasons = []
    for time, side, offered in attempts:
        try:
            return _boundary_at(trace, time, side, offered, stage, stage_of)
        except Unsplittable as reason:
            reasons.append(reason)
    raise reasons[-1]


def _sliced_for(trace: Trace, call: Event) -> dict[Slot, int]:
    """The variables that an argument of the call was just taken from, as in ``layer(x, per_layer[:, i])``."""
    makers = [trace.events[born] for index in call.inputs.values() if (born := trace.values[index].born) >= 0]
    sources = {index for maker in makers if maker.module is None for index in maker.uses}
    return {slot: index for slot, index in call.variables.items() if index in sources - set(call.inputs.values())}


def _running_sums(trace: Trace, call: Event) -> dict[Slot, int]:
    """The variables that hold one number, as after ``aux = aux + a``."""
    metas = {slot: trace.values[index].meta for slot, index in call.variables.items()}
    return {slot: call.variables[slot] for slot, meta in metas.items() if meta is not None and meta.ndim == 0}


def _boundary_at(
    trace: Trace, call: int, side: Side, offered: Mapping[Slot, int], stage: int, stage_of: Callable[[str], int]
) -> Boundary:
    event = trace.events[call]
    start = call if side == "inputs" else call + 1  # The next stage's first event.
    if event.in_autograd_function:
        raise Unsplittable(
            f"it calls {event.module!r} inside an autograd.Function, whose backward cannot reach another stage "
            "(for checkpointing, pass use_reentrant=False)"
        )
    for time, weight in trace.weight_uses:
        if (time < start) != (stage_of(weight) <= stage):
            raise Unsplittable(f"it uses {weight!r} of stage {stage_of(weight)} directly, in code of another stage")
    if escape := next((earlier.escape for earlier in trace.events[:start] if earlier.escape), None):
        raise Unsplittable(f"it {escape} before stage {stage + 1} begins, and that stage cannot repeat this")
    live = [
        index
        for index, time in trace.last_use.items()
        if trace.values[index].born < start <= time and trace.values[index].weight is None
    ]
    if not live:
        raise Unsplittable(f"stage {stage + 1} uses nothing that stage {stage} computes")
    slot_of = {index: slot for slot, index in offered.items() if not trace.values[index].is_random}
    if not_passed := [trace.values[index].origin for index in live if index not in slot_of]:
        raise Unsplittable(
            f"{not_passed[0]} is used after stage {stage}, but is not passed to {event.module!r} (a skip connection)"
        )
    crossing = [index for index in slot_of if index in live]
    earlier_calls = sum(time < call and name == event.module for time, name in trace.calls)
    slots, metas = tuple(slot_of[i] for i in crossing), tuple(trace.values[i].meta for i in crossing)
    makers = [trace.events[born].module for index in crossing if (born := trace.values[index].born) >= 0]
    return Boundary(str(event.module), earlier_calls, side, slots, metas, frozenset(filter(None, makers)))
