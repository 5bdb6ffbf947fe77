"""The forward of one stage."""

import weakref
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import nn

from stagewise._torch import SCHEDULES_SPLIT_ANY_BACKWARD, tree_map_only
from stagewise.errors import LayoutError
from stagewise.pipeline.autoforward.calling_convention import Convention, adapt, as_tensors
from stagewise.pipeline.autoforward.checks.randomness import RandomnessGuard
from stagewise.pipeline.autoforward.checks.side_effects import Snapshot
from stagewise.pipeline.autoforward.checks.split_backward import guard_split_backward
from stagewise.pipeline.autoforward.meta_copy import MetaCopy, assumed_attribute, is_tensors, left_in_argument
from stagewise.pipeline.autoforward.placeholder import (
    Placeholder,
    Unsplittable,
    on_meta,
    placeholders_in,
    tensors_in,
    with_received,
)
from stagewise.pipeline.autoforward.proxies import Proxies
from stagewise.pipeline.autoforward.run.activations import Shape, check_keywords, keyword_bits, pack, unpack
from stagewise.pipeline.autoforward.run.skipping import NeedsOwnPlaceholders, SkippedCalls, find_repeats
from stagewise.pipeline.autoforward.slots import Argument, Entry, Variable, dicts_in, entries_of, slots, variable_slots
from stagewise.pipeline.autoforward.trace.boundaries import Boundary, Side
from stagewise.pipeline.autoforward.trace.forward_plan import ForwardPlan, refusal
from stagewise.pipeline.units import unit_around


class StageForward:
    """Takes the place of ``part.forward``: runs the model's own forward from one boundary to the next."""

    def __init__(self, part: nn.Module, index: int, plan: ForwardPlan, meta_copy: MetaCopy) -> None:
        adapt(part)
        self.part, self.index, self.plan, self.meta_copy = part, index, plan, meta_copy
        self.entry = plan.boundaries[index - 1] if index else None
        self.exit = plan.boundaries[index] if index < len(plan.boundaries) else None
        self._own = {unit for unit, stage in plan.stage_of_unit.items() if stage == index}
        self.watched = self._own & plan.watches.keys()
        self.repeats = find_repeats(plan, index, meta_copy)
        self._own_forward = vars(part).get("forward")
        self._convention = Convention.of(part.forward)
        self._casts: dict[torch.dtype, torch.dtype] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Dynamo cannot trace the proxies. Layers that were compiled one by one stay compiled.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        result = run(args, kwargs)
        if self.entry is not None and not SCHEDULES_SPLIT_ANY_BACKWARD:
            guard_split_backward(tensors_in(args), tensors_in(result))
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_proxies"}

    @cached_property
    def _proxies(self) -> Proxies:
        return Proxies(self.meta_copy.model, self.plan.stage_of_unit, self._own)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            keywords = self._convention.keywords(kwargs)
            given = {name: value for name, value in kwargs.items() if name != self._convention.input_name}
            bits = keyword_bits(given, self._convention.names)
            run, first = self._begin(args, kwargs) if self.entry is None else self._resume(self.entry, args, bits)
            try:
                with self._proxies.installed(self.part, run):
                    forward = self._own_forward or type(self.part).forward.__get__(self.part)
                    with run.randomness if self.entry else nullcontext():
                        result = forward(first, **keywords)
                    return run.finish(as_tensors(result))
            except _Leave as leave:
                return pack(leave.boundary, leave.crossing, self.plan.example, run.input_shape, bits)
        except NeedsOwnPlaceholders:
            self.repeats = {}
            return self._run(args, kwargs)
        except Unsplittable as reason:
            raise refusal(f"Stage {self.index} of {type(self.part).__name__} cannot run this call", reason) from reason

    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple["_Run", Any]:
        name = self._convention.input_name
        given = [*args, kwargs[name]] if name in kwargs else args
        if len(given) != 1:
            raise LayoutError(
                f"The first stage takes one input, {name!r}, and was given {len(given)}. Only keywords reach the later "
                "stages, so pass the other arguments by keyword, on every rank: schedule.step(x, mask=mask)."
            )
        tensors = tensors_in(given)
        shape, device = (tuple(tensors[0].shape), tensors[0].device) if tensors else (None, torch.device("cpu"))
        return _Run(self, device, shape, None), given[0]

    def _resume(self, boundary: Boundary, args: tuple[Any, ...], keywords: int) -> tuple["_Run", Any]:
        received, shape, earlier_keywords = unpack(boundary, args, self.plan.example)
        check_keywords(earlier_keywords, keywords, self._convention.names)
        run = _Run(self, received[0].device, shape, received)
        if self.plan.example is None or shape is None:
            return run, Placeholder.of(run, "the input", None)
        self._follow_cast(boundary, received[0])
        dtype = self._casts.get(self.plan.example.dtype, self.plan.example.dtype)
        return run, Placeholder.of(run, "the input", torch.empty(shape, dtype=dtype, device="meta"))

    def _follow_cast(self, boundary: Boundary, activation: torch.Tensor) -> None:
        """After ``part.to(dtype)``, or under FSDP's mixed precision, masks and rotations must take the new dtype."""
        traced = boundary.metas[0]
        if traced is None or not traced.is_floating_point() or torch.is_autocast_enabled(activation.device.type):
            return
        current = self._casts.get(traced.dtype, traced.dtype)
        if activation.dtype != current:
            self.meta_copy.cast(current, activation.dtype)
            self._casts[traced.dtype] = activation.dtype


@dataclass
class _Leave(BaseException):
    """Ends the forward at the next stage's boundary. It is no ``Exception``, so the model cannot catch it."""

    boundary: Boundary
    crossing: Sequence[torch.Tensor]


class _Run:
    """One microbatch on its way through the proxies: before the stage's entry, then inside the stage."""

    def __init__(
        self,
        stage: StageForward,
        device: torch.device,
        input_shape: Shape | None,
        received: Sequence[torch.Tensor] | None,
    ) -> None:
        self.device, self.input_shape = device, input_shape
        self._stage, self._plan = stage, stage.plan
        self._waiting = received
        self._calls: Counter[str] = Counter()
        self._repeats, self._skipped = stage.repeats, SkippedCalls(stage.plan, stage.meta_copy)
        self._watched = {unit: stage.part.get_submodule(unit) for unit in stage.watched}  # Before they are proxied.
        # A weak reference: the run holds activations, which must not wait for the collector of cycles.
        observer = weakref.ref(self)
        self.randomness = RandomnessGuard(lambda meta: Placeholder.of(cast(_Run, observer()), "a random draw", meta))

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        identity = None
        if name in self._repeats:
            identity = self._repeats[name], *map(id, args), *kwargs, *map(id, kwargs.values())
            if answer := self._skipped.answers.get(identity):
                return answer[0]
        with self.randomness.paused():
            args, kwargs = self.randomness.hidden((args, kwargs))
            self._cross(name, "inputs", args, kwargs)
            is_own = self._plan.stage_of(name) == self._stage.index
            if is_own == (self._waiting is not None):
                raise Unsplittable(f"it calls {name!r} at another point than it did when the model was split")
            if is_own:
                output = self._compute(name, module, args, kwargs)
            else:
                output = self._skipped.skip(self, name, module, args, kwargs, identity)
            self._cross(name, "outputs", [output], {})
            self._calls[name] += 1
            return with_received(output)

    def attribute(self, name: str, value: Any) -> Any:
        if name.endswith(".training"):
            return self._stage.part.training
        if self._plan.stage_of(name) == self._stage.index:
            return value
        if not tensors_in(value):
            if self._stage.meta_copy.may_assign(name):
                return Placeholder.of(self, repr(name), assumed_attribute())
            if name not in self._plan.constants and self._stage.meta_copy.may_fill(name, value):
                raise Unsplittable(f"it looks at {name!r}, which a call on another stage may have changed")
            return value
        return tree_map_only(torch.Tensor, lambda tensor: Placeholder.of(self, repr(name), on_meta(tensor)), value)

    def assigned(self, name: str, value: Any) -> None:
        """Every stage that runs this code sets its own copy."""

    def computed(self, operands: Sequence[torch.Tensor], results: Sequence[Placeholder]) -> None:
        """Harmless in itself: the results are checked where they would count."""
        self._skipped.check_shapes()

    def escaped(self, values: Sequence[Placeholder], how: str) -> None:
        raise Unsplittable(f"it {how} {values[0].origin}, which is on another stage")

    def finish(self, result: Any) -> Any:
        if self._stage.exit is not None or self._waiting is not None:
            raise Unsplittable("it returns without the calls that it made when the model was split")
        return _present(self.randomness.hidden(result), "its result")

    def _compute(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dicts = dicts_in(args, kwargs)
        for entry, value in entries_of(dicts).items():  # In place, as the forward and other layers hold the dict too.
            if (present := _present(value, repr(name))) is not value:
                dicts[entry.argument][entry.key] = present
        given = [*args, *kwargs.values()]
        args = tuple(_present(argument, repr(name)) for argument in args)
        kwargs = {key: _present(argument, repr(name)) for key, argument in kwargs.items()}
        # The last stage may change its arguments, but for the containers that were rebuilt around what it received.
        pairs = zip(given, [*args, *kwargs.values()], strict=True)
        before = Snapshot([new for old, new in pairs if self._stage.exit is not None or new is not old])
        entries = entries_of(dicts)
        unit = unit_around(name, self._watched)
        with self._plan.watches[unit].over(self._watched[unit]) if unit else nullcontext():
            output = module(*args, **kwargs)
        if changed := before.changed():
            sent_inputs = self._plan.sent_inputs.get(name, ())
            sent = [value for slot, value in slots(args, kwargs).items() if slot in sent_inputs]
            passed_on = Snapshot([output, *sent])
            as_traced = _written_as_traced(dicts, entries, self._plan.writes.get(name, ()))
            if not all(value in passed_on or id(value) in as_traced for value in changed):
                raise left_in_argument(name)
        if name in self._plan.assumed:
            self._plan.confirm(name, tensors_in((args, kwargs)), output)
        return output

    def _cross(self, name: str, side: Side, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Enter or leave the stage, if one of its boundaries lies here."""
        boundary = self._stage.exit if self._waiting is None else self._stage.entry
        if boundary is None or (boundary.module, boundary.occurrence, boundary.side) != (name, self._calls[name], side):
            return
        found = slots(args, kwargs)
        if any(isinstance(holder, Variable) for holder, _ in boundary.slots):
            found |= variable_slots()
        if not all(slot in found for slot in boundary.slots):
            raise Unsplittable(f"the {side} of {name!r} are not those that it had when the model was split")
        if self._waiting is None:
            raise _Leave(boundary, [_present(found[slot], "the next stage") for slot in boundary.slots])
        for slot, tensor in zip(boundary.slots, self._waiting, strict=True):
            value = found[slot]
            if not isinstance(value, Placeholder) or (value.meta is not None and value.meta.shape != tensor.shape):
                raise Unsplittable(f"it received a tensor of shape {tuple(tensor.shape)} that does not fit {name!r}")
            self._skipped.check_unshared(value)
            # What arrives is a leaf, which autograd would not let the model change in place.
            value.received = tensor.clone() if tensor.requires_grad else tensor
        self._waiting, self.randomness.is_hiding = None, False
        self._skipped.forget()


def _written_as_traced(
    dicts: Mapping[Argument, Mapping[Any, Any]], before: Mapping[Entry, Any], traced: Container[Entry]
) -> set[int]:
    """The ``id`` of each dict's storage, if all that changed in them is what later stages know of and are sent."""
    after = entries_of(dicts)
    written = [entry for entry, value in after.items() if entry not in before or value is not before[entry]]
    if before.keys() <= after.keys() and all(entry in traced and is_tensors(after[entry]) for entry in written):
        return {id(getattr(held, "data", held)) for held in dicts.values()}
    return set()


def _present(tree: Any, user: str) -> Any:
    if placeholders := placeholders_in(tree := with_received(tree)):
        raise Unsplittable(f"{user} needs {placeholders[0].origin}, which is on another stage")
    return tree
