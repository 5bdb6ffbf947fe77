"""One microbatch on its way through one stage: first along the tape, then computing, up to the next stage's units."""

import contextlib
import contextvars
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stagewise._torch import is_in_autograd_function, root_of_view, tree_map_only, version_of
from stagewise.pipeline.autoforward.placeholder import Unsplittable
from stagewise.pipeline.autoforward.replay.arguments import Reachable, at, refill
from stagewise.pipeline.autoforward.replay.random_state import random_state, set_random_state
from stagewise.pipeline.autoforward.replay.tape import Event, Tape, dumps, loads
from stagewise.pipeline.autoforward.replay.values import Form, Key, Value

Roots = dict[Hashable, Any]
_ARGUMENTS = "arguments"


class Run:
    """Answers the calls of units and the operations on values.

    Args:
        received: The tensors that came with ``tape``.
        leave: Ends the forward, at the first thing that only a later stage can do.
        closed: Objects that each stage keeps to itself, such as its key-value cache.
    """

    def __init__(
        self,
        stage: int,
        is_last: bool,
        device: torch.device,
        tape: Tape,
        received: Iterable[torch.Tensor],
        leave: Callable[[], None],
        closed: Iterable[Any],
    ) -> None:
        self.stage, self.is_last, self.device, self.tape = stage, is_last, device, tape
        self.position = 0
        """The number of events so far."""
        self.is_over = self.is_inside_unit = False
        self.may_track_gradients: set[int] = set()
        """By ``id``: the entries of the batch."""
        self._leave, self._closed = leave, tuple(closed)
        self._tracks_gradients = torch.is_grad_enabled()
        # What arrives is a leaf, which autograd would not let the model change in place.
        copies = [tensor.clone() if tensor.requires_grad else tensor for tensor in received]
        self._data: dict[Key, torch.Tensor] = dict(zip(tape.crossing, copies, strict=True))
        self._overlapping = [(self._data[key], version_of(self._data[key])) for key in tape.overlapping]
        self._alive: weakref.WeakValueDictionary[Key, Value] = weakref.WeakValueDictionary()
        self._random = random_state(device) if not is_last else {}

    @property
    def is_replaying(self) -> bool:
        return self.position < len(self.tape.events) and not self.is_over

    @property
    def is_recording(self) -> bool:
        return not (self.is_last or self.is_over or self.is_inside_unit or self.is_replaying)

    def call(self, name: str, owner: int, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Answer a call of a unit of stage ``owner``."""
        # transformers gathers router logits and hidden states by hooks, in a dict that a context variable holds.
        roots: Roots = {
            variable.name: held for variable, held in contextvars.copy_context().items() if type(held) is dict
        }
        roots[_ARGUMENTS] = [args, dict(kwargs)]
        if self.is_replaying:
            return self._replay(repr(name), roots)
        if owner > self.stage and self.is_recording:
            self._leave()
        if owner != self.stage:
            raise Unsplittable(f"it calls {name!r} of stage {owner} in the midst of stage {self.stage}")
        if self.is_recording and self._tracks_gradients and is_in_autograd_function():
            raise _in_autograd_function(repr(name))
        return self._compute(repr(name), module, roots)

    def operate(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, values: list[Value]) -> Any:
        roots: Roots = {_ARGUMENTS: [args, dict(kwargs)]}
        if self.is_replaying:
            return self._replay(name, roots)
        if self.is_recording and any(value.stage > self.stage for value in values):
            self._leave()
        if not self.is_over and is_in_autograd_function() and any(value.form.requires_grad for value in values):
            raise _in_autograd_function(values[0].origin)
        if not self.is_recording:
            args, kwargs = tree_map_only(Value, Value.present, (args, kwargs))
            return function(*args, **kwargs)
        for value in values:
            value.present()
        return self._compute(name, function, roots)

    def value(self, key: Key, origin: str, form: Form, tensor: torch.Tensor | None = None, stage: int = -1) -> Value:
        """The one value of that key."""
        value = self._alive.get(key)
        if value is None:
            data = self._data.get(key) if tensor is None else tensor
            value = self._alive[key] = Value.of(self, key, origin, form, data, stage)
        value.form = form
        return value

    def encode(self, item: Any, origin: str, before: Reachable | None = None) -> tuple[bytes, dict[Key, torch.Tensor]]:
        """``item`` for the tape, and the tensors in it that are new."""
        keys, paths = (dict(before.keys), before.paths) if before else ({}, {})
        new: dict[Key, torch.Tensor] = {}

        def refer(entry: Any) -> Any:
            if id(entry) in paths:
                return paths[id(entry)], None
            if not isinstance(entry, torch.Tensor):
                return None
            if isinstance(entry, Value) and not entry.run.is_over:
                return entry.key, entry.form
            tensor = entry.present() if isinstance(entry, Value) else entry
            if id(tensor) not in keys:
                keys[id(tensor)] = self._next_key()
                new[keys[id(tensor)]] = tensor
            return keys[id(tensor)], Form.of(tensor)

        try:
            return dumps(item, refer), new
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise Unsplittable(f"{origin} holds an object that cannot be sent to a later stage ({error})") from error

    def decode(self, data: bytes, origin: str, roots: Roots, new: Mapping[Key, torch.Tensor]) -> Any:
        def resolve(reference: tuple[Any, Form | None]) -> Any:
            address, form = reference
            return at(roots, address) if form is None else self.value(address, origin, form, new.get(address))

        return loads(data, resolve)

    def pin(self, tensors: Mapping[Key, torch.Tensor]) -> None:
        """Send these to all later stages, though no value of them is alive."""
        self._data.update(tensors)
        self.tape.pinned.update(tensors)

    def crossing(self) -> tuple[torch.Tensor, ...]:
        """The data of all that the forward can still reach. The tape gets their keys."""
        data = {key: self._data[key] for key in self.tape.pinned}
        for key, value in list(self._alive.items()):
            if value.tensor is not None:
                data[key] = value.tensor
        by_memory = defaultdict(set)
        for key, tensor in data.items():
            by_memory[id(root_of_view(tensor))].add(key)
        self.tape.crossing = list(data)
        self.tape.overlapping &= data.keys()
        self.tape.overlapping.update(*(keys for keys in by_memory.values() if len(keys) > 1))
        # FSDP frees the memory of a parameter once its forward is over.
        return tuple(tensor.clone() if isinstance(tensor, nn.Parameter) else tensor for tensor in data.values())

    def check_complete(self) -> None:
        if self.is_replaying:
            raise Unsplittable(f"it returns, where an earlier stage went on to {self.tape.events[self.position].label}")
        if any(version_of(tensor) != version for tensor, version in self._overlapping):
            raise Unsplittable("it changes a tensor in place whose views were sent from the stage before as copies")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards calls go straight to their modules, as when activation checkpointing repeats them."""
        try:
            yield
        finally:
            self.is_over = True
            self._data, self._overlapping = {}, []
            self._leave, self._closed = _over, ()

    def _compute(self, label: str, function: Callable[..., Any], roots: Roots) -> Any:
        is_recording = self.is_recording
        before = Reachable(roots if is_recording else {_ARGUMENTS: roots[_ARGUMENTS]}, self._closed)
        if is_recording and not all(map(self._is_of_the_batch, before.tracked_by_autograd())):
            raise Unsplittable(f"{label} gets a weight or a result through a plain list, a closure or a global")
        given = list(roots[_ARGUMENTS])  # The values must outlive the call: its result may be one of them.
        before.unwrap(_ARGUMENTS)
        args, kwargs = roots[_ARGUMENTS]
        was_inside, self.is_inside_unit = self.is_inside_unit, True
        try:
            result = function(*args, **kwargs)
            if not is_recording:
                return result
            roots[_ARGUMENTS][:] = given
            return self._record(label, result, roots, before)
        finally:
            self.is_inside_unit = was_inside

    def _is_of_the_batch(self, tensor: torch.Tensor) -> bool:
        """Views count too: wav2vec2 adds an axis to its input, and sets ``requires_grad`` on that."""
        return id(root_of_view(tensor)) in self.may_track_gradients

    def _record(self, label: str, result: Any, roots: Roots, before: Reachable) -> Any:
        # The dict of keywords is this call's own.
        changes = [change for change in before.changed_containers() if change[0] != (_ARGUMENTS, 1)]
        outcome, new = self.encode((result, changes), f"the result of {label}", before)
        written = []
        for tensor in before.changed_tensors():
            written.append((before.paths[id(tensor)], self._next_key(), Form.of(tensor)))
        now = random_state(self.device)
        moved = {generator: state for generator, state in now.items() if state != self._random[generator]}
        self._random = now
        self.tape.events.append(Event(label, outcome, written, moved))
        return self._apply(self.tape.events[-1], roots, new, is_own=True)

    def _replay(self, label: str, roots: Roots) -> Any:
        event = self.tape.events[self.position]
        if event.label != label:
            raise Unsplittable(f"it comes to {label} on this stage, where an earlier stage came to {event.label}")
        set_random_state(event.random, self.device)
        return self._apply(event, roots, {}, is_own=False)

    def _apply(self, event: Event, roots: Roots, new: Mapping[Key, torch.Tensor], is_own: bool) -> Any:
        """The stage that computed an event takes its outcome from the tape too, so that all stages see the same."""
        origin = f"the output of {event.label}"
        written = [(at(roots, path), key, form) for path, key, form in event.written]
        result, changes = self.decode(event.outcome, origin, roots, new)
        for container, contents in [(at(roots, path), contents) for path, contents in changes]:
            refill(container, contents)
        for tensor, key, form in written:
            self._turn_into_value(tensor, Value.of(self, key, origin, form, self._data.get(key)), is_own)
        self.position += 1
        return result

    def _turn_into_value(self, tensor: torch.Tensor, value: Value, is_own: bool) -> None:
        """After ``total += x`` only one stage has ``total``. The forward holds that object, so it changes in place."""
        origin, key = value.origin, value.key
        try:
            if root_of_view(tensor) is not tensor:
                raise RuntimeError("it is a view")
            torch.utils.swap_tensors(tensor, value)
        except RuntimeError as error:
            raise Unsplittable(
                f"it writes {origin} into a tensor that has views or that autograd has saved; "
                "make a new tensor instead, as in total = total + x"
            ) from error
        turned: Any = tensor
        if is_own:
            turned.tensor = value
        self._alive[key] = turned

    def _next_key(self) -> int:
        self.tape.value_count += 1
        return self.tape.value_count


def plain_output(output: Any) -> Any:
    """The last stage's result, with the data of its values in their places."""
    roots: Roots = {_ARGUMENTS: [output]}
    Reachable(roots).unwrap(_ARGUMENTS)
    (output,) = roots[_ARGUMENTS]
    tree_map_only(Value, Value.present, output)  # Those that are left have no data, and raise.
    return output


def _in_autograd_function(what: str) -> Unsplittable:
    return Unsplittable(
        f"it uses {what} inside an autograd.Function, whose backward cannot reach another stage "
        "(for checkpointing, pass use_reentrant=False)"
    )


def _over() -> None:
    """A run that is over has no forward to leave."""
