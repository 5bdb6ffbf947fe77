"""One run of the whole forward with no data, which records what depends on what."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagewise._torch import is_in_autograd_function, tree_map_only, version_of
from stagewise.pipeline.autoforward.calling_convention import Convention, adapt, as_tensors
from stagewise.pipeline.autoforward.checks.randomness import RandomnessGuard
from stagewise.pipeline.autoforward.meta_copy import MetaCopy, Prediction, assumed_attribute, assumed_output
from stagewise.pipeline.autoforward.placeholder import (
    Placeholder,
    ShapesNeeded,
    Unsplittable,
    is_immutable,
    on_meta,
    placeholders_in,
    tensors_in,
)
from stagewise.pipeline.autoforward.proxies import MISSING, Proxies
from stagewise.pipeline.autoforward.slots import Slot, slots, variable_slots
from stagewise.pipeline.autoforward.trace.boundaries import Event, Trace, Value


@dataclass(frozen=True)
class TracedForward:
    trace: Trace
    example: torch.Tensor | None
    """The input, on the meta device; ``None`` after a run without shapes."""
    assumed: frozenset[str]
    """The modules that were not run, but taken to return one tensor."""
    is_simple: bool
    """Whether every module returned one tensor."""
    reads: frozenset[tuple[str, str | None]]
    """The units' attributes that the forward takes for constants, each with the module called last before that."""


def trace_forward(
    model: nn.Module, units: Collection[str], example: torch.Tensor | None, keywords: Mapping[str, Any]
) -> TracedForward:
    """Trace a weightless copy of ``model``. With no ``example``, not even shapes are known and no unit is run."""
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        meta_copy = MetaCopy(model, units)
        adapt(meta_copy.model)
        tracer = _Tracer(meta_copy, shaped=example is not None)
        convention = Convention.of(meta_copy.model.forward)
        keywords = convention.keywords({**dict.fromkeys(convention.required), **keywords})
        before = _shared_buffers(meta_copy.model)
        with Proxies(meta_copy.model, units, own=()).installed(meta_copy.model, tracer), tracer.randomness:
            result = as_tensors(meta_copy.model.forward(tracer.new("the input", on_meta(example), born=-1), **keywords))
        returned = tensors_in(vars(result) if hasattr(result, "__dataclass_fields__") else result)
        tracer.computed(tracer.randomness.hidden(returned), [])
        for name, (buffer, version) in _shared_buffers(meta_copy.model).items():
            if name in before and (buffer is not before[name][0] or version != before[name][1]):
                raise Unsplittable(f"it changes the buffer {name!r}, of which every stage has a copy")
    trace = Trace(tracer.values, tracer.events)
    return TracedForward(trace, on_meta(example), frozenset(tracer.assumed), tracer.is_simple, frozenset(tracer.reads))


class _Tracer:
    """Observes every placeholder and handles every proxy: in a trace, all units count as another stage's."""

    def __init__(self, meta_copy: MetaCopy, shaped: bool) -> None:
        self.device = torch.device("cpu")
        self.values: list[Value] = []
        self.events: list[Event] = []
        self.assumed: set[str] = set()
        self.is_simple = True
        self.reads: set[tuple[str, str | None]] = set()
        self.randomness = RandomnessGuard(self._drawn)
        self._last_called: str | None = None
        self._meta_copy, self._shaped = meta_copy, shaped
        self._index: dict[Placeholder, int] = {}

    def new(self, origin: str, meta: torch.Tensor | None, **facts: Any) -> Placeholder:
        return self._note(Placeholder.of(self, origin, meta), **facts)

    def call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._last_called = name
        with self.randomness.paused():
            return self._call(name, module, *self.randomness.hidden((args, kwargs)))

    def _call(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_tracked(list((given := slots(args, kwargs)).values()))
        origin, inputs, variables = f"the output of {name!r}", self._indices(given), self._indices(variable_slots())
        prediction = Prediction(None)
        if self._shaped:
            prediction = self._predict(name, module, args, kwargs)
            prediction.write(args, kwargs, lambda meta: self.new(origin, on_meta(meta)))
            output = tree_map_only(torch.Tensor, lambda meta: self.new(origin, on_meta(meta)), prediction.output)
            self.is_simple &= isinstance(output, Placeholder)
        elif all(map(is_immutable, [*args, *kwargs.values()])):
            output = self.new(origin, None)
            self.assumed.add(name)
        else:
            raise ShapesNeeded(f"it passes {name!r} an object that could be changed")
        event = Event(
            tuple(inputs.values()),
            name,
            inputs,
            self._indices(slots([output], {})),
            variables,
            frozenset(prediction.writes),
            in_autograd_function=is_in_autograd_function(),
        )
        self.events.append(event)
        return output

    def attribute(self, name: str, value: Any) -> Any:
        is_result = not tensors_in(value) and self._meta_copy.may_assign(name)
        if not self._shaped and (is_result or not (value is MISSING or isinstance(value, nn.Parameter | int | str))):
            raise ShapesNeeded(f"it looks at {name!r}, which a call may have changed")
        if is_result:
            return self.new(repr(name), assumed_attribute(), weight=name)
        if not tensors_in(value):
            self.reads.add((name, self._last_called))
            return value
        return tree_map_only(torch.Tensor, lambda tensor: self.new(repr(name), on_meta(tensor), weight=name), value)

    def assigned(self, name: str, value: Any) -> None:
        if not is_immutable(value):  # The forward may keep it, and find there what the unit puts in.
            self.reads.add((name, self._last_called))

    def computed(self, operands: Sequence[torch.Tensor], results: Sequence[Placeholder]) -> None:
        self._check_tracked(operands)
        for result in results:
            if result not in self._index:
                self._note(result)
        self.events.append(Event(tuple(self._index[operand] for operand in placeholders_in(operands))))

    def escaped(self, values: Sequence[Placeholder], how: str) -> None:
        self.events.append(Event(tuple(self._index[value] for value in values), escape=f"{how} {values[0].origin}"))

    def _drawn(self, meta: torch.Tensor) -> Placeholder:
        value = self.new("a random draw", meta, is_random=True)
        self.events.append(Event(()))
        return value

    def _predict(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prediction:
        # A failure of the first module, or of a bare one, more likely means that the input is wrong.
        may_assume = bool(module._modules) and any(event.module for event in self.events)
        try:
            prediction = self._meta_copy.predict(name, module, args, kwargs)
        except Exception as error:
            if isinstance(error, Unsplittable) or not may_assume:
                raise
        else:
            if not prediction.is_approximate:
                return prediction
            if not may_assume:
                raise ShapesNeeded(f"a trial run of {name!r} failed inside it")
            if prediction.writes or not isinstance(prediction.output, torch.Tensor):
                return prediction
        self.assumed.add(name)  # Its own stage confirms this.
        return Prediction(assumed_output(args, kwargs))

    def _note(self, value: Placeholder, **facts: Any) -> Placeholder:
        self._index[value] = len(self.values)
        self.values.append(Value(**{"origin": value.origin, "born": len(self.events), "meta": value.meta, **facts}))
        return value

    def _indices(self, found: Mapping[Slot, torch.Tensor]) -> dict[Slot, int]:
        return {slot: self._index[value] for slot, value in found.items() if isinstance(value, Placeholder)}

    def _check_tracked(self, tensors: Sequence[torch.Tensor]) -> None:
        if any(not isinstance(t, Placeholder) and (t.is_meta or isinstance(t, nn.Parameter)) for t in tensors):
            raise Unsplittable("it reaches a weight or a result through a plain list, a closure or a global")


def _shared_buffers(model: nn.Module) -> dict[str, tuple[torch.Tensor, int]]:
    """The persistent buffers outside the units, which are those that the meta copy has data for."""
    return {
        f"{path}.{name}".lstrip("."): (buffer, 0 if isinstance(buffer, Placeholder) else version_of(buffer))
        for path, module in model.named_modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set and not buffer.is_meta
    }
